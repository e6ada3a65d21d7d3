"""The draft vocabulary: which of the target's tokens a head can propose."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.interface import Output
from eagle_train.drafts.kinds import kind_of
from eagle_train.recipe.model import HeadSettings
from eagle_train.target.tensors import TargetTensors, is_copy

STEP = 1024
LARGEST_AUTOMATIC = 32768
ENOUGH_COVERAGE = 0.98
RIDGE = 1e-3
DISCOUNT = 0.75


def _room_for(distinct: float) -> int:
    return min(math.ceil(max(int(distinct), 1) / STEP) * STEP, LARGEST_AUTOMATIC)


def sized(spec: HeadSpec, settings: HeadSettings, distinct: float) -> HeadSpec:
    """With the vocabulary's size for replies that use so many distinct tokens. A head to continue keeps its own."""
    if settings.init or kind_of(spec).output(spec) is Output.ALWAYS_BORROWED:
        return spec
    wanted = settings.draft_vocab_size
    size = _room_for(distinct) if wanted == "auto" else spec.vocab_size if wanted == "full" else wanted
    return replace(spec, draft_vocab_size=min(size, spec.vocab_size))


def choose(counts: Tensor, size: int) -> Tensor:
    """The ascending ids of the commonest tokens. Ties go to low ids, which BPE gives to common tokens."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def coverage(draft_ids: Tensor, counts: Tensor) -> float:
    """The share of the counted tokens that the head can propose."""
    return float(counts[draft_ids].sum() / counts.sum().clamp(min=1))


def grown(draft_ids: Tensor, counts: Tensor) -> Tensor:
    """`draft_ids` and the counted tokens that it lacks, commonest first, in whole steps up to a cap."""
    missing = counts.index_fill(0, draft_ids, 0)
    size = min(len(draft_ids) + _room_for(int(missing.count_nonzero())), len(counts))
    return choose(missing.index_fill(0, draft_ids, int(counts.max()) + 1), size)


def exchanged(draft_ids: Tensor, size: int, *counts: Tensor) -> Tensor:
    """The tokens that are commonest where each kind of traffic weighs the same. One seen once tells little."""
    shares = sum((each.double() - DISCOUNT).clamp(min=0) / each.sum().clamp(min=1) for each in counts)
    assert isinstance(shares, Tensor)
    return choose(shares.index_add(0, draft_ids, shares.new_full(draft_ids.shape, 1e-15)), size)


def _with_old_rows(rows: Tensor, ids: Tensor, old: Tensor, old_ids: Tensor) -> Tensor:
    kept = torch.isin(old_ids, ids)
    rows[torch.searchsorted(ids, old_ids[kept])] = old[kept]
    return rows


def grown_output_layer(
    old: Tensor, old_ids: Tensor, ids: Tensor, target: TargetTensors, confidence: float
) -> Tensor:
    """Output rows for the ascending `ids`. Old tokens keep theirs.

    A head's states have their own scale and basis, so the target's rows cannot be copied in. The affine map
    that best turns the target's rows into the head's is fitted on the old tokens, and applied to the new.
    At `confidence` 0, a new token gets the old tokens' mean logit and is never drafted.
    """
    known, ours = target.output_rows(old_ids), old.float()
    centre = known.mean(0)
    known = known - centre
    gram = (known.T @ known).double()
    gram += RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    basis = torch.linalg.solve(gram, (known.T @ (ours - ours.mean(0))).double()).float()
    rows = (ours.mean(0) + confidence * (target.output_rows(ids) - centre) @ basis).to(old.dtype)
    return _with_old_rows(rows, ids, old, old_ids)


def frozen_output_layer(old: Tensor, old_ids: Tensor, ids: Tensor, target: TargetTensors) -> Tensor:
    """For one that training will not correct. If its rows are the target's, so are the new ones."""
    if is_copy(target.output_rows(old_ids), old):
        return _with_old_rows(target.output_rows(ids).to(old.dtype), ids, old, old_ids)
    return grown_output_layer(old, old_ids, ids, target, 1.0)


def grown_rows(old: Tensor, old_ids: Tensor, ids: Tensor) -> Tensor:
    """For any other weight that adds to the logits. A new token gets the old tokens' mean row, which favours none."""
    rows = old.float().mean(0).to(old.dtype).repeat(len(ids), 1)
    return _with_old_rows(rows, ids, old, old_ids)
