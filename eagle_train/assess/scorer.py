"""Score a head where that is fastest: on a GPU, in the type and with the attention that training has there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from eagle_train.drafts.base import Head
from eagle_train.drafts.folder import StoredHead
from eagle_train.ops.attention import Attention, tiled_attention
from eagle_train.ops.devices import gpu_is_full, own_device
from eagle_train.ops.rope import RopeSpec
from eagle_train.processes import release_memory
from eagle_train.progress import log
from eagle_train.recipe.model import ComputeSettings
from eagle_train.records import Features, Split
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.run.states import RunStates
from eagle_train.target.tensors import TargetTensors
from eagle_train.training.backend import compute_dtype
from eagle_train.training.objective import kernel_for
from eagle_train.training.scoring import Scored, batches, score, total

DEEPEST = 7
"""For a report, every k up to this one is scored too, so that the best can be found."""
Watch = Callable[[Iterable[Features], int], Iterable[Features]]
"""Passes samples on to be scored at some k, and takes what it needs of each."""


def unwatched(samples: Iterable[Features], k: int) -> Iterable[Features]:
    return samples


def _twin(head: Head, rope: RopeSpec) -> Head:
    return head.around(replace(head.spec, rope=rope), head.state_dict(), head.embedding, head.draft_ids)


class Scorer:
    """The GPU is taken only once there are states to score, so a server that is launched for them finds it empty."""

    def __init__(
        self, stored: StoredHead, tensors: TargetTensors, compute: ComputeSettings, every_k: bool = False
    ) -> None:
        self.tensors, self.compute, self.every_k = tensors, compute, every_k
        self.head = stored.build(tensors)
        """It stays on the CPU."""
        self._warned = False

    @cached_property
    def _placed(self) -> tuple[Head, Attention]:
        if (device := own_device()).type == "cpu":
            return self.head, tiled_attention
        head = _twin(self.head, self.head.spec.rope).to(device, compute_dtype(self.compute, on_gpu=True))
        return head, kernel_for(head, gradients=False)

    def leave_the_gpu(self) -> None:
        vars(self).pop("_placed", None)
        release_memory()

    def _batch(self, members: list[Features], ks: Sequence[int], rope: RopeSpec) -> list[Scored]:
        try:
            head, kernel = self._placed
            return score(head if rope == head.spec.rope else _twin(head, rope), members, ks, kernel)
        except RuntimeError as error:
            if not gpu_is_full(error):
                raise
        if not self._warned:
            log.warning("The GPU has too little free memory, so some replies are scored on the CPU.")
        self._warned = True
        return score(_twin(self.head, rope), members, ks)

    def score(
        self, samples: Iterable[Features], k: int, rope: RopeSpec | None = None, also: Iterable[int] = ()
    ) -> list[Scored]:
        """`rope` takes the place of the head's own. `also` has further values of k to score."""
        every = range(1, max(k, DEEPEST) + 1) if self.every_k else ()
        ks = sorted({k, *also, *every})
        rope = rope or self.head.spec.rope
        return [scored for members in batches(samples) for scored in self._batch(members, ks, rope)]


def score_split(
    run: StoredRun,
    stored: StoredHead,
    split: Split,
    *,
    replay: bool = False,
    every_k: bool = False,
    watch: Watch = unwatched,
) -> list[Scored]:
    scorer, k = Scorer(stored, run.tensors, run.recipe.compute, every_k), run.recipe.eval.k
    with RunStates(run) as states:
        return scorer.score(watch(states.read(splits.keys(run, split, replay=replay)), k), k)


def acceptance_length(run: StoredRun, stored: StoredHead, split: Split, *, replay: bool = False) -> float:
    return total(score_split(run, stored, split, replay=replay), run.recipe.eval.k).length
