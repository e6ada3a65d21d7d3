"""Read and rewrite a quantized matrix: FP8 with any scale layout, and NVFP4."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from eagle_train.errors import InputError

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
FP4 = torch.tensor(E2M1 + [-value for value in E2M1])
"""The value of each code. A byte has two, the low half first."""
NVFP4_GROUP = 16
FP8_BLOCK = 128
ROWS_AT_ONCE = 8192


def matrix_key(weights: Mapping[str, Tensor], stem: str) -> str | None:
    return next((key for key in (f"{stem}.weight", f"{stem}.weight_packed") if key in weights), None)


def _is_plain(stored: Tensor) -> bool:
    return stored.is_floating_point() and stored.element_size() > 1


def _spread(scale: Tensor, rows: Tensor, shape: tuple[int, int]) -> Tensor:
    """Per-tensor, per-row, per-group or per-block scales, as one value per element of some rows."""
    scale = scale.float().reshape(len(scale) if scale.dim() else 1, -1)
    height, width = (
        FP8_BLOCK if count == -(-size // FP8_BLOCK) else -(-size // count)
        for size, count in zip(shape, scale.shape, strict=True)
    )
    return scale[rows // height].repeat_interleave(width, 1)[:, : shape[1]]


def _scales(
    weights: Mapping[str, Tensor], stem: str, stored: Tensor, width: int, where: str
) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, with what each of their values is multiplied by."""

    def part(*names: str) -> Tensor | None:
        return next((weights[f"{stem}.{name}"] for name in names if f"{stem}.{name}" in weights), None)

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
    for rows in torch.arange(len(stored)).split(ROWS_AT_ONCE):
        yield slice(int(rows[0]), int(rows[-1]) + 1), _spread(scale, rows, (len(stored), width)) * overall


def _values(block: Tensor) -> Tensor:
    if block.is_floating_point():
        return block.float()
    return FP4[torch.stack([block & 15, block >> 4], -1).flatten(1).long()]


def read_matrix(weights: Mapping[str, Tensor], stem: str, width: int, where: str) -> Tensor:
    """The matrix stored under `stem`: as it is, or in bfloat16 if it was quantized."""
    stored = weights[matrix_key(weights, stem) or stem]
    if _is_plain(stored):
        return stored
    width = stored.shape[-1] if stored.is_floating_point() else width
    matrix = torch.empty(len(stored), width, dtype=torch.bfloat16)
    for rows, scales in _scales(weights, stem, stored, width, where):
        matrix[rows] = (_values(stored[rows]) * scales).bfloat16()
    return matrix


def rewritten(weights: Mapping[str, Tensor], stem: str, matrix: Tensor, generator: torch.Generator) -> Tensor:
    """`matrix` in the form of the one under `stem`, whose scales stay.

    A value goes to the code above or below it by chance, so that it is right on average. Fine-tuning moves most
    weights by less than half a step, and the nearest code would be the old one.
    """
    stored = weights[matrix_key(weights, stem) or stem]
    if _is_plain(stored):
        return matrix.to(stored.dtype)
    fp8, result = stored.is_floating_point(), torch.empty_like(stored, dtype=torch.uint8)
    table = torch.arange(256, dtype=torch.uint8).view(stored.dtype).float() if fp8 else FP4
    codes = table.argsort(stable=True)
    codes = codes[table[codes].isfinite()]
    grid = table[codes]
    for rows, scales in _scales(weights, stem, stored, matrix.shape[1], ""):
        wanted = (matrix[rows].float() / scales).nan_to_num().clamp(grid[0], grid[-1])
        above = torch.bucketize(wanted, grid).clamp(min=1)
        drawn = grid[above - 1].lerp(grid[above], torch.rand(wanted.shape, generator=generator))
        chosen = codes[above - (wanted <= drawn).long()].to(torch.uint8)
        result[rows] = chosen if fp8 else chosen[:, 0::2] | chosen[:, 1::2] << 4
    return result.view(stored.dtype)
