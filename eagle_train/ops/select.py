"""Choose the attention kernel for a device, trusting a fused one only after it matches its plain twin."""

import logging

import torch
from torch import Tensor

from eagle_train.errors import first_line
from eagle_train.ops.attention import Attention, plain_attention, tiled_attention
from eagle_train.ops.visibility import Visibility

TOLERANCE = 0.03
"""Relative to each result's norm. Rounding to bfloat16 gives about 0.005; a wrong mask gives over 0.1."""


def _results(
    kernel: Attention, device: torch.device, dtype: torch.dtype, shapes: list[tuple[int, int]]
) -> list[Tensor]:
    """Outputs and gradients on two samples that share their first 150 rows."""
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
    out, lse = kernel(inputs[0], inputs[1], inputs[2], Visibility(row[200:], ends, row - 150 * (row >= 300)))
    gradients = torch.autograd.grad(out.float().square().sum() + lse.sin().sum(), inputs)
    return [tensor.detach().float() for tensor in (out, lse, *gradients)]


def checked(
    kernel: Attention, device: torch.device, dtype: torch.dtype, shapes: list[tuple[int, int]]
) -> Attention:
    """`kernel`, or the tiled one if it fails or disagrees. `shapes` are (heads, width) of q, k and v."""
    try:
        pairs = zip(
            _results(kernel, device, dtype, shapes),
            _results(plain_attention, device, dtype, shapes),
            strict=True,
        )
        if all((got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs):
            return kernel
        problem = "its results differ from the plain kernel's"
    except Exception as error:  # Compilers and drivers raise all kinds.
        problem = first_line(error)
    logging.getLogger("eagle_train").warning("Fused attention is off, so training is slower: %s.", problem)
    return tiled_attention


def attention_for(device: torch.device, dtype: torch.dtype, shapes: list[tuple[int, int]]) -> Attention:
    if device.type != "cuda":
        return tiled_attention
    from eagle_train.ops.flex import fused_attention

    return checked(fused_attention, device, dtype, shapes)
