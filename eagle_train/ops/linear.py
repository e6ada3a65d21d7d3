"""x @ weight.T, through oneDNN for float32 on a CPU.

torch sends those products to MKL, which on AMD processors runs at half of oneDNN's speed, and at a tenth on
the few rows that speculative decoding has. On Intel's, MKL is the faster on few rows. No user trains on a CPU,
but the project's own experiments do.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 1 << 16
"""Below this many elements, setting oneDNN up for a new shape costs more than it saves."""
FEW_ROWS = 128


@functools.cache
def _on_intel() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "GenuineIntel" in info.read_text()


def _one_dnn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@functools.cache
def _one_dnn_works() -> bool:
    """The operator is not a documented one, so it is tried before it is trusted."""
    # Every batch has another shape, and by default two caches keep 1,024 shapes of over a megabyte each.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")
    x, weight = torch.arange(6.0, device="cpu").view(2, 3), torch.arange(12.0, device="cpu").view(3, 4).T
    try:
        return torch.backends.mkl.is_available() and _one_dnn(x, weight).equal(x @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def _suits(x: Tensor, weight: Tensor) -> bool:
    float32_on_cpu = weight.is_cpu and x.dtype == weight.dtype == torch.float32
    enough = x.numel() > FEW_ROWS * x.shape[-1] * _on_intel()
    return enough and float32_on_cpu and weight.numel() >= SMALLEST_WEIGHT and _one_dnn_works()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _one_dnn(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_x = linear(d_out, weight.T) if ctx.needs_input_grad[0] else None
        d_weight = linear(d_out.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None
        return d_x, d_weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits(x, weight):
        return nn.functional.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    out = _Product.apply(x, weight) if torch.is_grad_enabled() else _one_dnn(x, weight)
    return out if bias is None else out + bias


def unrounded(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` of matrices, in at least float32. In bfloat16 a logit of 32 is off by up to 0.125."""
    if weight.element_size() > 2 or weight.is_cpu:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return linear(x.to(dtype), weight.to(dtype))
    return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_in(model: nn.Module) -> None:
    """Switch another library's plain linear layers to this one."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
