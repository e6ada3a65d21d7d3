"""Noise on the aux states, which keeps a head from learning repeated samples by heart."""

from functools import cache

import torch
from torch import Tensor

from eagle_train.drafts.packing import PackedBatch

POOL = 1 << 20
CHUNK_VALUES = 1 << 24
PRIME = 2**31 - 1


@cache
def _pool(width: int, device: torch.device) -> Tensor:
    """[POOL, width]: overlapping windows on one fixed sequence of normal numbers."""
    values = torch.randn(POOL + width - 1, generator=torch.Generator().manual_seed(0))
    return values.to(device).unfold(0, width, 1)


def _mixed(a: Tensor, b: Tensor | int) -> Tensor:
    x = (a * 48_271 + b) % PRIME
    return (x * x + x * 69_621) % PRIME


def add_noise(batch: PackedBatch, layers: int, strength: float, draw: int) -> None:
    """In place. The deviation is `strength` times a state's mean magnitude, which outliers move less than its norm.

    A row's noise depends only on `draw`, its position and its token. So it is the same however a step's
    samples are shared among ranks and micro-batches, and after a resume.
    """
    windows = _mixed(_mixed(batch.tokens, draw % PRIME), batch.positions) % POOL
    pool, rows = _pool(batch.aux.shape[1], batch.aux.device), max(1, CHUNK_VALUES // batch.aux.shape[1])
    for aux, chosen in zip(batch.aux.split(rows), windows.split(rows), strict=True):
        states, noise = aux.unflatten(1, (layers, -1)), pool[chosen].unflatten(1, (layers, -1))
        states += noise.mul_(states.abs().mean(-1, keepdim=True, dtype=torch.float32) * strength)
