"""Restore a quantized matrix: FP8 with any scale layout, and NVFP4."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eagle_train.errors import InputError

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
NVFP4_GROUP = 16
FP8_BLOCK = 128
ROWS_AT_ONCE = 8192


def _spread(scale: Tensor, rows: Tensor, shape: tuple[int, int]) -> Tensor:
    """Per-tensor, per-row, per-group or per-block scales, as one value per element of some rows."""
    scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
    height, width = (
        FP8_BLOCK if count == -(-size // FP8_BLOCK) else -(-size // count)
        for size, count in zip(shape, scale.shape, strict=True)
    )
    return scale[rows // height].repeat_interleave(width, 1)[:, : shape[1]]


def _unpack_fp4(packed: Tensor) -> Tensor:
    """Two values a byte, the low half first."""
    table = torch.tensor(E2M1 + [-value for value in E2M1])
    return table[torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()]


def read_matrix(weights: Mapping[str, Tensor], stem: str, width: int, where: str) -> Tensor:
    """The matrix stored under `stem`: as it is, or in bfloat16 if it was quantized."""

    def part(*names: str) -> Tensor | None:
        return next((weights[f"{stem}.{name}"] for name in names if f"{stem}.{name}" in weights), None)

    stored = part("weight", "weight_packed")
    assert stored is not None
    if stored.is_floating_point() and stored.element_size() > 1:
        return stored
    scale = part("weight_scale_inv", "weight_scale")
    fp4 = stored.dtype == torch.uint8 and stored.shape[1] * 2 == width
    if (
        scale is None
        or not scale.is_floating_point()
        or not (scale.shape[-1] * NVFP4_GROUP == width if fp4 else stored.is_floating_point())
    ):
        raise InputError(
            f"{where}: {stem} is quantized as {stored.dtype}, which is neither FP8 nor NVFP4",
            "Give --target the unquantized checkpoint, and --server the quantized model's server.",
        )
    overall = 1.0
    if (multiplier := part("weight_scale_2")) is not None:
        overall = float(multiplier)
    elif (divisor := part("weight_global_scale")) is not None:
        overall = 1 / float(divisor)
    matrix = torch.empty(len(stored), width, dtype=torch.bfloat16)
    for rows in torch.arange(len(stored)).split(ROWS_AT_ONCE):
        block = stored[int(rows[0]) : int(rows[-1]) + 1]
        values = _unpack_fp4(block) if fp4 else block.float()
        matrix[rows] = (values * _spread(scale, rows, (len(stored), width)) * overall).bfloat16()
    return matrix
