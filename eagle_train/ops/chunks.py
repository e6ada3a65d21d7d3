"""Apply a row-wise function to very many rows, holding only one chunk's intermediates at a time.

torch's checkpointing would keep each chunk's output until they are joined. That doubles them, and leaves the
heap in pieces: over a gigabyte at 262,144 rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle_train.ops.attention import widen

RowWise = Callable[..., tuple[Tensor, ...]]


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but it keeps only its inputs, and runs again for the gradients."""
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def in_chunks(
    function: RowWise, inputs: Sequence[Tensor], parameters: Sequence[Tensor], size: int
) -> tuple[Tensor, ...]:
    """`function(*inputs)`. Gradients reach only `parameters`, and are made by running each chunk again."""
    return _InChunks.apply(function, inputs, size, *(each for each in parameters if each.requires_grad))


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: RowWise, inputs: Sequence[Tensor], size: int, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        rows, outputs = len(inputs[0]), list[Tensor]()
        ctx.function, ctx.inputs, ctx.parameters = function, inputs, parameters
        ctx.chunks = [slice(start, start + size) for start in range(0, rows, size)]
        for chunk in ctx.chunks:
            parts = function(*(x[chunk] for x in inputs))
            outputs = outputs or [part.new_empty(rows, *part.shape[1:]) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[chunk] = part
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        totals: dict[int, Tensor] = {}
        for chunk in ctx.chunks:
            with torch.enable_grad():
                parts = ctx.function(*(x[chunk] for x in ctx.inputs))
            gradients = torch.autograd.grad(
                parts, ctx.parameters, [d[chunk] for d in d_outputs], allow_unused=True
            )
            for index, gradient in enumerate(gradients):
                if gradient is not None:
                    totals[index] = (
                        totals[index].add_(gradient) if index in totals else widen(gradient).clone()
                    )
        return (
            None,
            None,
            None,
            *(
                totals[index].to(each.dtype) if index in totals else None
                for index, each in enumerate(ctx.parameters)
            ),
        )
