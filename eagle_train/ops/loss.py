"""Cross-entropy against the teacher, fused with the output projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from eagle_train.ops.attention import exp_, widen
from eagle_train.ops.compiling import for_any_size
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

    def at(self, rows: Tensor) -> "Targets":
        return Targets(
            self.probabilities.index_select(0, rows), None if self.rest is None else self.rest[rows]
        )


TargetsOf = Callable[[slice | Tensor], Targets]
RowLoss = Callable[[Tensor, Tensor, Tensor | None, Tensor], tuple[Tensor, Tensor, Tensor]]


def plain_loss(states: Tensor, weight: Tensor, targets_of: TargetsOf, row_weights: Tensor) -> Tensor:
    targets = targets_of(slice(None))
    log_q = widen(states @ weight.T).log_softmax(-1)
    losses = -(targets.probabilities * log_q).sum(-1)
    if targets.rest is not None:
        losses = losses - targets.rest * log_q.masked_fill(targets.probabilities > 0, -torch.inf).logsumexp(
            -1
        )
    return (losses * row_weights).sum()


def row_loss(
    logits: Tensor, p: Tensor, rest: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From logits [S, rows, Vd] and `Targets`' fields: the weighted losses, their gradient, and the top ids.

    A GPU runs this compiled, so that no float32 copy of the logits is written to memory.
    """
    log_q = widen(logits).log_softmax(-1)
    losses, mass = -(log_q * p).sum(-1), p.sum(-1)
    if rest is not None:
        unlisted = log_q.masked_fill(p > 0, torch.finfo(log_q.dtype).min)
        rest = rest * (p == 0).any(-1)
        losses -= rest * unlisted.logsumexp(-1)
        p, mass = p + rest[:, None] * unlisted.softmax(-1), mass + rest
    gradient = exp_(log_q).mul_(mass[:, None]).sub_(p).mul_(weights[..., None])
    return losses * weights, gradient.to(logits.dtype), logits.argmax(-1)


def compiled_row_loss(backend: Any = "inductor") -> RowLoss:
    compiled = for_any_size(row_loss, backend)

    def kernel(
        logits: Tensor, p: Tensor, rest: Tensor | None, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The compiler makes a kernel for each layout, and tells views from other tensors. So it gets only one kind."""
        if len(p) == 1:
            return row_loss(logits, p, rest, weights)
        p, weights = p.contiguous().detach(), weights.clone(memory_format=torch.contiguous_format)
        return compiled(logits.detach(), p, None if rest is None else rest.detach(), weights)

    return kernel


def fused_loss(
    states: Tensor,
    weight: Tensor,
    targets_of: TargetsOf,
    row_weights: Tensor,
    kernel: RowLoss = row_loss,
    bias: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses, and the draft ids that come top [S, R].

    `states` is [S, R, H], `weight` [Vd, H] and `row_weights` [S, R]. All steps of a row share one target,
    so the teacher is asked once per row. Gradients are made chunk by chunk in the forward pass, and no
    rows x vocabulary tensor outlives its chunk. `bias` is more states and their weight, whose logits are added.
    """
    return _Fused.apply(targets_of, row_weights, kernel, states, weight, *bias)


def state_distances(states: Tensor, final: Tensor) -> Tensor:
    """Of each row: squared, and relative to the target's state. 0 on rows that have none, and so hold zeros."""
    size = widen(final).square().sum(-1)
    return (widen(states) - final).square().sum(-1) * torch.where(size > 0, 1 / size, 0)


def chunk_rows(logits_per_row: int, device: torch.device) -> int:
    return max(64, CHUNK_LOGITS.get(device.type, DEFAULT_CHUNK_LOGITS) // logits_per_row)


class _Fused(torch.autograd.Function):
    """`factors` are states and their weight, in turn."""

    @staticmethod
    def forward(
        ctx: Any, targets_of: TargetsOf, row_weights: Tensor, kernel: RowLoss, *factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        (steps, rows), states, weights = row_weights.shape, factors[::2], factors[1::2]
        total = row_weights.new_zeros(())
        drafts = torch.empty(steps, rows, dtype=torch.long, device=total.device)
        d_states = [torch.empty_like(each) for each in states]
        d_weights = [
            torch.zeros_like(weight, dtype=total.dtype) if wanted else None
            for weight, wanted in zip(weights, ctx.needs_input_grad[4::2], strict=True)
        ]
        count = -(-rows // chunk_rows(steps * len(weights[0]), total.device))
        for index in range(count):
            chunk = slice(rows * index // count, rows * (index + 1) // count)
            inputs, targets = [each[:, chunk].contiguous() for each in states], targets_of(chunk)
            losses, d_logits, drafts[:, chunk] = kernel(
                reduce(Tensor.add_, map(linear, inputs, weights)),
                targets.probabilities,
                targets.rest,
                row_weights[:, chunk],
            )
            total += losses.sum()
            for x, weight, d_x, d_weight in zip(inputs, weights, d_states, d_weights, strict=True):
                d_x[:, chunk] = linear(d_logits, weight.T)
                if d_weight is not None:
                    d_weight += linear(d_logits.flatten(0, 1).T, x.flatten(0, 1).T)
        ctx.save_for_backward(*chain.from_iterable(zip(d_states, d_weights, strict=True)))
        ctx.mark_non_differentiable(drafts)
        return total, drafts

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if each is None else each * d_total for each in ctx.saved_tensors)
