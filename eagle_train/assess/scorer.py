"""Score a head where that is fastest: on a GPU, in the type and with the attention that training has there."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from eagle_train.drafts.base import Head, HeadSpec
from eagle_train.drafts.folder import StoredHead
from eagle_train.ops.attention import Attention, tiled_attention
from eagle_train.ops.devices import gpu_is_full, own_device
from eagle_train.processes import release_memory
from eagle_train.progress import log
from eagle_train.recipe.model import LARGEST_K, ComputeSettings
from eagle_train.records import Features, Split
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.run.states import RunStates
from eagle_train.store.layers import with_layers
from eagle_train.target.tensors import TargetTensors
from eagle_train.training.backend import compute_dtype
from eagle_train.training.objective import kernel_for
from eagle_train.training.scoring import Scored, batches, score, total

EVERY_K_UP_TO, STRIDE = 7, 4
Watch = Callable[[Iterable[Features], int], Iterable[Features]]
"""Passes samples on to be scored at some k, and takes what it needs of each."""


def unwatched(samples: Iterable[Features], k: int) -> Iterable[Features]:
    return samples


def ks_to_compare(spec: HeadSpec, k: int) -> list[int]:
    """Those among which a report seeks the best. Each costs a block draft a pass, so its larger ones are spaced."""
    if spec.drafts is None:
        return list(range(1, max(k, EVERY_K_UP_TO) + 1))
    most = min(spec.drafts, LARGEST_K)
    return sorted({k, most, *range(1, min(most, EVERY_K_UP_TO)), *range(EVERY_K_UP_TO, most, STRIDE)})


def _twin(head: Head, spec: HeadSpec) -> Head:
    return head.around(spec, head.state_dict(), head.embedding, head.draft_ids)


class Scorer:
    """The GPU is taken only once there are states to score, so a server that is launched for them finds it empty."""

    def __init__(
        self, stored: StoredHead, tensors: TargetTensors, compute: ComputeSettings, every_k: bool = False
    ) -> None:
        self.tensors, self.compute, self.every_k = tensors, compute, every_k
        # In float32, an MTP layer's stacked experts would take twice the memory only to be cast back.
        experts = {name: each.dtype for name, each in stored.weights.items() if each.dim() == 3}
        self.head = stored.build(tensors, None if own_device().type == "cpu" else experts)
        """It stays on the CPU."""
        self._warned = False

    @cached_property
    def _placed(self) -> tuple[Head, Attention]:
        if (device := own_device()).type == "cpu":
            return self.head, tiled_attention
        head = _twin(self.head, self.head.spec).to(device, compute_dtype(self.compute, on_gpu=True))
        return head, kernel_for(head, gradients=False)

    def leave_the_gpu(self) -> None:
        vars(self).pop("_placed", None)
        release_memory()

    def _batch(self, members: list[Features], ks: Sequence[int], spec: HeadSpec) -> list[Scored]:
        try:
            head, kernel = self._placed
            return score(head if spec == head.spec else _twin(head, spec), members, ks, kernel)
        except RuntimeError as error:
            if not gpu_is_full(error):
                raise
        if not self._warned:
            log.warning("The GPU has too little free memory, so some replies are scored on the CPU.")
        self._warned = True
        return score(_twin(self.head, spec), members, ks)

    def score(self, samples: Iterable[Features], k: int, spec: HeadSpec | None = None) -> list[Scored]:
        """`spec` takes the place of the head's own."""
        spec = spec or self.head.spec
        ks = ks_to_compare(spec, k) if self.every_k else [k]
        samples = (with_layers(spec.aux_layers, sample) for sample in samples)
        return [scored for members in batches(samples) for scored in self._batch(members, ks, spec)]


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
