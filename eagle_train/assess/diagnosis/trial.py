"""Score a head as it is wired, or wired another way, on states of more layers than it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from eagle_train.assess.intervals import gain_interval
from eagle_train.assess.scorer import Scorer
from eagle_train.drafts.base import Head, HeadSpec
from eagle_train.records import Features
from eagle_train.store.layers import with_layers
from eagle_train.training.scoring import Scored, total

SURE = 0.998
"""High, as many changes are tried."""


@dataclass(frozen=True)
class Wiring:
    spec: HeadSpec
    shift: int = 0
    """Each token meets the state of this many positions later than the engines give it."""

    def changed(self, **fields: Any) -> "Wiring":
        return replace(self, spec=replace(self.spec, **fields))


@dataclass(frozen=True)
class Trial:
    wiring: Wiring
    scores: list[Scored]
    k: int

    @cached_property
    def length(self) -> float:
        return total(self.scores, self.k).length

    @cached_property
    def first(self) -> float:
        """The share of positions at which the first draft is the target's top token."""
        return sum(s.agreed for s in self.scores) / max(sum(len(s.first_drafts) for s in self.scores), 1)

    def beats(self, other: "Trial", by: float) -> bool:
        """Surely, and by at least this share of the length."""
        if self.length < (1 + by) * other.length:
            return False
        ours, theirs = ([(s.key, s.rounds[self.k]) for s in trial.scores] for trial in (self, other))
        return gain_interval(ours, theirs, SURE)[0] > 0


@dataclass(frozen=True)
class Bench:
    scorer: Scorer
    layers: tuple[int, ...]
    """Those that the samples' states have."""
    k: int

    @property
    def head(self) -> Head:
        return self.scorer.head

    @property
    def as_given(self) -> Wiring:
        return Wiring(self.head.spec)

    def _fed(self, samples: Sequence[Features], wiring: Wiring) -> Iterator[Features]:
        for sample in (with_layers(wiring.spec.aux_layers, each) for each in samples):
            aux = torch.cat(sample.aux_rows(0, len(sample.tokens)))
            rows = (torch.arange(len(aux)) + wiring.shift).clamp(0, len(aux) - 1)
            yield replace(sample, aux=(aux[rows] if wiring.shift else aux,))

    def run(self, samples: Sequence[Features], wiring: Wiring, k: int | None = None) -> Trial:
        k = k or self.k
        return Trial(wiring, self.scorer.score(self._fed(samples, wiring), k, wiring.spec), k)
