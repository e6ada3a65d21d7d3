"""Score a head where that is fastest: on a GPU, in the type and with the attention that training has there."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from eagle_train.head.network import Head, outline
from eagle_train.head.rope import RopeSpec
from eagle_train.ops.attention import Attention, tiled_attention
from eagle_train.ops.devices import gpu_is_full, own_device
from eagle_train.progress import log
from eagle_train.recipe.model import ComputeSettings
from eagle_train.records import Features
from eagle_train.training.engine import compute_dtype
from eagle_train.training.scoring import Scored, batches, score
from eagle_train.training.unroll import kernel_for


def _twin(head: Head, rope: RopeSpec) -> Head:
    """It shares the head's tensors, until it is moved."""
    twin = outline(replace(head.spec, rope=rope))
    twin.load_state_dict(head.state_dict(), assign=True)
    twin.embedding, twin.draft_ids = head.embedding, head.draft_ids
    return twin


class Scorer:
    """The GPU is taken only once there are states to score, so a server that is launched for them finds it empty."""

    def __init__(self, head: Head, compute: ComputeSettings) -> None:
        """`head` stays on the CPU."""
        self.head, self.compute = head, compute
        self._warned = False

    @cached_property
    def _placed(self) -> tuple[Head, Attention]:
        if (device := own_device()).type == "cpu":
            return self.head, tiled_attention
        head = _twin(self.head, self.head.spec.rope).to(device, compute_dtype(self.compute, on_gpu=True))
        return head, kernel_for(head, gradients=False)

    def leave_the_gpu(self) -> None:
        vars(self).pop("_placed", None)

    def _batch(self, members: list[Features], k: int, rope: RopeSpec) -> list[Scored]:
        try:
            head, kernel = self._placed
            return score(head if rope == head.spec.rope else _twin(head, rope), members, k, kernel)
        except RuntimeError as error:
            if not gpu_is_full(error):
                raise
        if not self._warned:
            log.warning("The GPU has too little free memory, so some replies are scored on the CPU.")
        self._warned = True
        return score(_twin(self.head, rope), members, k)

    def score(self, samples: Iterable[Features], k: int, rope: RopeSpec | None = None) -> list[Scored]:
        """`rope` takes the place of the head's own."""
        rope = rope or self.head.spec.rope
        return [scored for members in batches(samples) for scored in self._batch(members, k, rope)]
