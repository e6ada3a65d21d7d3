"""States in 8 bits. Every 32 channels of a row have their own scale, so a huge value coarsens only those."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class EightBitRows:
    values: Tensor
    """[rows, width] int8."""
    scales: Tensor
    """[rows, blocks] bfloat16."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Tensor:
        """bfloat16. Only these rows are expanded."""
        blocks = self.values[rows].unflatten(1, (self.scales.shape[1], -1))
        return (blocks.bfloat16() * self.scales[rows][..., None]).flatten(1)


def to_eight_bits(states: Tensor) -> EightBitRows:
    values, scales = [], []
    for rows in states.split(ROWS_AT_ONCE):
        blocks = rows.float().unflatten(1, (-1, math.gcd(states.shape[1], BLOCK)))
        scales.append((blocks.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16())
        values.append((blocks / scales[-1][..., None]).round_().clamp_(-127, 127).to(torch.int8).flatten(1))
    return EightBitRows(torch.cat(values), torch.cat(scales))
