"""Confidence intervals for acceptance lengths. Whole conversations are resampled, as their rounds are alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

RESAMPLES = 2000
FEWEST_CONVERSATIONS = 10
"""With fewer, an interval is too narrow to decide by."""

Group = tuple[str, Sequence[int]]
"""A conversation, and the drafts accepted in each round of one of its replies."""


def _totals(groups: Iterable[Group]) -> dict[str, Tensor]:
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for name, rounds in groups:
        totals[name] += torch.tensor([sum(rounds), len(rounds)])
    return totals


def _resampled(totals: dict[str, Tensor], names: list[str]) -> Tensor:
    table, generator = torch.stack([totals[name] for name in names]), torch.Generator().manual_seed(0)
    draws = (
        table[torch.randint(len(names), (100, len(names)), generator=generator)]
        for _ in range(RESAMPLES // 100)
    )
    accepted, rounds = torch.cat([drawn.sum(1) for drawn in draws]).unbind(1)
    return 1 + accepted / rounds.clamp(min=1)


def _bounds(values: Tensor, level: float) -> tuple[float, float]:
    return float(values.quantile((1 - level) / 2)), float(values.quantile((1 + level) / 2))


def length_interval(groups: Iterable[Group], level: float = 0.95) -> tuple[float, float]:
    totals = _totals(groups)
    return _bounds(_resampled(totals, sorted(totals)), level)


def gain_interval(ours: Iterable[Group], theirs: Iterable[Group], level: float = 0.95) -> tuple[float, float]:
    """Of our length less theirs, on the conversations that both have."""
    a, b = _totals(ours), _totals(theirs)
    names = sorted(a.keys() & b.keys())
    return _bounds(_resampled(a, names) - _resampled(b, names), level) if names else (0.0, 0.0)
