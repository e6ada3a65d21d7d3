"""Cross-entropy against the teacher, fused with the output projection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle_train.ops.attention import widen
from eagle_train.ops.linear import linear

CHUNK_LOGITS = {"cpu": 1 << 21}
DEFAULT_CHUNK_LOGITS = 1 << 27


@dataclass(frozen=True)
class Targets:
    """The teacher's view of some rows. Mass on tokens outside the draft vocabulary is left out."""

    probabilities: Tensor
    """[rows, Vd]."""
    rest: Tensor | None = None
    """[rows] mass that is known only to lie on the tokens whose probability is 0 above."""


Teacher = Callable[[slice], Targets]


def plain_loss(states: Tensor, weight: Tensor, teacher: Teacher, row_weights: Tensor) -> Tensor:
    targets = teacher(slice(None))
    log_q = widen(states @ weight.T).log_softmax(-1)
    losses = -(targets.probabilities * log_q).sum(-1)
    if targets.rest is not None:
        losses = losses - targets.rest * log_q.masked_fill(targets.probabilities > 0, -torch.inf).logsumexp(
            -1
        )
    return (losses * row_weights).sum()


def fused_loss(
    states: Tensor, weight: Tensor, teacher: Teacher, row_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses, and the draft ids that come top [S, R].

    `states` is [S, R, H], `weight` [Vd, H] and `row_weights` [S, R]. All steps of a row share one target,
    so the teacher is asked once per row. Gradients are made chunk by chunk in the forward pass, and no
    rows x vocabulary tensor outlives its chunk.
    """
    return _Fused.apply(states, weight, teacher, row_weights)


def chunk_rows(logits_per_row: int, device: torch.device) -> int:
    return max(64, CHUNK_LOGITS.get(device.type, DEFAULT_CHUNK_LOGITS) // logits_per_row)


def _losses_and_gradient(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    log_q, p = logits.log_softmax(-1), targets.probabilities
    losses, mass = -(log_q * p).sum(-1), p.sum(-1)
    if targets.rest is not None:
        unlisted = log_q.masked_fill(p > 0, torch.finfo(log_q.dtype).min)
        rest = targets.rest * (p == 0).any(-1)
        losses -= rest * unlisted.logsumexp(-1)
        p, mass = p + rest[:, None] * unlisted.softmax(-1), mass + rest
    return losses, log_q.exp_().mul_(mass[:, None]).sub_(p)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, teacher: Teacher, row_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps, rows, _ = states.shape
        total = row_weights.new_zeros(())
        drafts = torch.empty(steps, rows, dtype=torch.long, device=states.device)
        d_states = torch.empty_like(states)
        d_weight = torch.zeros_like(weight, dtype=total.dtype) if ctx.needs_input_grad[1] else None
        size = chunk_rows(steps * len(weight), states.device)
        for start in range(0, rows, size):
            chunk = slice(start, start + size)
            inputs = states[:, chunk].contiguous()
            logits = widen(linear(inputs, weight))
            drafts[:, chunk] = logits.argmax(-1)
            losses, d_logits = _losses_and_gradient(logits, teacher(chunk))
            total += (losses * row_weights[:, chunk]).sum()
            d_logits = d_logits.mul_(row_weights[:, chunk, None]).to(states.dtype)
            d_states[:, chunk] = linear(d_logits, weight.T)
            if d_weight is not None:
                d_weight += linear(d_logits.flatten(0, 1).T, inputs.flatten(0, 1).T)
        ctx.save_for_backward(d_states, d_weight)
        ctx.mark_non_differentiable(drafts)
        return total, drafts

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        d_states, d_weight = ctx.saved_tensors
        return d_states * d_total, None if d_weight is None else d_weight * d_total, None, None
