"""The draft vocabulary: which of the target's tokens a head can propose."""

from torch import Tensor

STEP = 1024
LARGEST_AUTOMATIC = 32768


def automatic_size(counts: Tensor) -> int:
    """Room for every token that the replies use, in whole steps, up to a cap."""
    seen = int((counts > 0).sum())
    return min(-(-max(seen, 1) // STEP) * STEP, LARGEST_AUTOMATIC, len(counts))


def choose(counts: Tensor, size: int) -> Tensor:
    """The ascending ids of the commonest tokens. Ties go to low ids, which BPE gives to common tokens."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def coverage(draft_ids: Tensor, counts: Tensor) -> float:
    """The share of the counted tokens that the head can propose."""
    return float(counts[draft_ids].sum() / counts.sum().clamp(min=1))


def grown(draft_ids: Tensor, counts: Tensor) -> Tensor:
    """`draft_ids` and the counted tokens that it lacks, commonest first, in whole steps up to a cap."""
    missing = counts.index_fill(0, draft_ids, 0)
    size = min(len(draft_ids) + automatic_size(missing), len(counts))
    return choose(missing.index_fill(0, draft_ids, int(counts.max()) + 1), size)
