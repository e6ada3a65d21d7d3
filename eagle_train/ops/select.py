"""Choose the kernels for a device, trusting a fused one only after it matches its plain twin."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from eagle_train.errors import first_line
from eagle_train.ops.attention import Attention, plain_attention, tiled_attention
from eagle_train.ops.chunks import recomputed
from eagle_train.ops.loss import (
    RowLoss,
    Targets,
    chunk_rows,
    compiled_row_loss,
    fused_loss,
    plain_loss,
    row_loss,
)
from eagle_train.ops.visibility import Visibility

TOLERANCE = 0.03
"""Relative to each result's norm. Rounding to bfloat16 gives about 0.005; a wrong mask gives over 0.1."""
CHECKED_ROWS = 1024
"""The compiler splits the loss's reductions to suit its first call, so that one must be of a usual size."""


@dataclass(frozen=True)
class Call:
    """One way in which a head calls the attention kernel."""

    windowed: bool = False
    gradients: bool = True
    recomputed: bool = False
    """The backward pass calls it again."""


def _attention_results(
    kernel: Attention,
    device: torch.device,
    dtype: torch.dtype,
    shapes: list[tuple[int, int]],
    call: Call,
) -> list[Tensor]:
    """On two samples that share their first 150 rows. Training and validation compile apart, so both run."""
    generator = torch.Generator().manual_seed(0)
    sizes = 200, 400, 400
    inputs = [
        (torch.randn(size, *shape, generator=generator) * shape[1] ** -0.25)
        .to(device, dtype)
        .requires_grad_()
        for size, shape in zip(sizes, shapes, strict=True)
    ]
    row = torch.arange(400, device=device)
    ends = torch.where((row >= 150) & (row < 300), 300, 400)
    view = Visibility(
        row[200:], ends, row - 150 * (row >= 300), 140 if call.windowed else None, row[200:] % 16
    )
    with torch.no_grad():
        results = [*kernel(inputs[0], inputs[1], inputs[2], view)]
    if call.gradients:
        out, lse = (recomputed(kernel) if call.recomputed else kernel)(inputs[0], inputs[1], inputs[2], view)
        results += [out, lse, *torch.autograd.grad(out.float().square().sum() + lse.sin().sum(), inputs)]
    return [tensor.detach().float() for tensor in results]


def _loss_results(
    kernel: RowLoss | None, device: torch.device, dtype: torch.dtype, steps: int, vocabulary: int
) -> list[Tensor]:
    """Losses and gradients, with and without a bucket for unlisted tokens. No kernel means autograd."""
    generator, results = torch.Generator().manual_seed(0), []
    count = min(CHECKED_ROWS, chunk_rows(steps * vocabulary, device))
    states, weight = (
        (torch.randn(size, generator=generator) / 2).to(device, dtype).requires_grad_()
        for size in ((steps, count, 16), (vocabulary, 16))
    )
    p = (4 * torch.randn(count, vocabulary, generator=generator).to(device)).softmax(-1)
    p[:, ::3] = 0
    weights = torch.rand(steps, count, generator=generator).to(device)
    for rest in (None, 1 - p.sum(-1)):

        def targets_of(rows: slice | Tensor, rest: Tensor | None = rest) -> Targets:
            return Targets(p[rows], None if rest is None else rest[rows])

        arguments = states, weight, targets_of, weights
        loss = plain_loss(*arguments) if kernel is None else fused_loss(*arguments, kernel)[0]
        results += [loss, *torch.autograd.grad(loss, (states, weight))]
    return [tensor.detach().float() for tensor in results]


def _passes(name: str, got: Callable[[], list[Tensor]], want: Callable[[], list[Tensor]]) -> bool:
    try:
        if all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(got(), want(), strict=True)):
            return True
        problem = "its results differ from the plain kernel's"
    except Exception as error:  # Compilers and drivers raise all kinds.
        problem = first_line(error)
    # Ranks above 0 show only errors.
    where = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    logging.getLogger("eagle_train").error("%s is off%s, so the work is slower: %s.", name, where, problem)
    return False


def checked(
    kernel: Attention,
    device: torch.device,
    dtype: torch.dtype,
    shapes: list[tuple[int, int]],
    calls: Sequence[Call] = (Call(),),
) -> Attention:
    """`kernel`, or the tiled one if it fails or disagrees. `shapes` are (heads, width) of q, k and v."""

    def results(each: Attention) -> list[Tensor]:
        return [x for call in calls for x in _attention_results(each, device, dtype, shapes, call)]

    got, want = partial(results, kernel), partial(results, plain_attention)
    return kernel if _passes("Fused attention", got, want) else tiled_attention


def checked_loss(
    kernel: RowLoss, device: torch.device, dtype: torch.dtype, steps: int, vocabulary: int
) -> RowLoss:
    """`kernel`, or the uncompiled one if it fails or disagrees."""
    got, want = (partial(_loss_results, each, device, dtype, steps, vocabulary) for each in (kernel, None))
    return kernel if _passes("The compiled loss", got, want) else row_loss


def attention_for(
    device: torch.device,
    dtype: torch.dtype,
    shapes: list[tuple[int, int]],
    calls: Sequence[Call] = (Call(),),
) -> Attention:
    if device.type != "cuda":
        return tiled_attention
    from eagle_train.ops.flex import FusedAttention, fused_attention

    # The same compiled kernel, with the keys in spans as those of a very long context are.
    in_spans = FusedAttention(most_elements=0)
    passed = checked(in_spans, device, dtype, shapes, calls) is in_spans
    return fused_attention if passed else tiled_attention


def loss_for(device: torch.device, dtype: torch.dtype, steps: int, vocabulary: int) -> RowLoss:
    if device.type != "cuda":
        return row_loss
    return checked_loss(compiled_row_loss(), device, dtype, steps, vocabulary)
