"""One rank's peak memory in training. The tests hold this arithmetic against the step itself, on meta tensors."""

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.kinds import meta_head
from eagle_train.drafts.packing import BatchShape
from eagle_train.recipe.model import Recipe
from eagle_train.records import Hyperparameters
from eagle_train.run.states import BATCHES_AHEAD
from eagle_train.training.backend import compute_dtype
from eagle_train.training.optimizer import muon_shapes
from eagle_train.training.zero_config import BUCKET

PROCESS_BYTES = 0.6e9
"""Python, torch and their scratch space; or on a GPU, the CUDA context."""


def parameter_counts(spec: HeadSpec, hyper: Hyperparameters) -> tuple[int, int, int]:
    """All the parameters, those that are trained, and the optimizer's master weights and moments."""
    head = meta_head(spec)
    trained, inner = head.trained(hyper), head.inner()
    total, count = (sum(p.numel() for p in part) for part in (head.parameters(), trained.values()))
    by_muon = sum(trained[name].numel() for name in muon_shapes(trained, inner, hyper))
    return total, count, 3 * count - by_muon


def peak_bytes(
    recipe: Recipe, spec: HeadSpec, hyper: Hyperparameters, rows: BatchShape, ranks: int, on_gpu: bool
) -> int:
    """On its GPU, or else in main memory."""
    compute, size = recipe.compute, compute_dtype(recipe.compute, on_gpu).itemsize
    total, trained, optimizer = parameter_counts(spec, hyper)
    streams, width = recipe.store.max_gb is not None, spec.target_hidden_size
    # A rank that streams keeps the target's whole output layer, for samples that come without a normaliser.
    frozen = spec.vocab_size * (spec.hidden_size + width * streams) + spec.draft_vocab_size * width
    held = size * (total + frozen) + 4 * trained / (1 if compute.zero_stage == 1 else ranks)
    held += 0 if on_gpu and compute.offload_optimizer else 4 * optimizer / ranks
    held += (1 + (BATCHES_AHEAD if streams else 1)) * 2 * (rows.total * spec.aux_width + rows.live * width)

    head = meta_head(spec)
    largest = max(p.numel() for p in head.trained(hyper).values())
    step = head.step_bytes(hyper, rows, size, on_gpu)
    update = 16 * largest
    if ranks > 1 or compute.zero_stage:
        # Ranks reduce in float32: ZeRO 1 all at once, and 2 by bucket or matrix.
        reduced = 4 * trained if compute.zero_stage == 1 else 14 * largest + size * BUCKET * on_gpu
        # Then each gathers the matrices that it owns.
        update = max(update + 4 * trained // ranks, size * trained + reduced)
    return round(PROCESS_BYTES + held + max(step, update))
