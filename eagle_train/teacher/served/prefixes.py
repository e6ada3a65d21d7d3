"""Let a request skip the states of a prefix that another request of the same pass brings."""

import threading
from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle_train.records import Features, common_prefix

RECENT = 4
"""A conversation's turns are sent together, so the best prefix is nearly always among the last few."""
FEWEST_SKIPPED = 64
LONGEST_WAIT = 48
"""The most claims that may wait in a line. Behind a slow request, their states pile up in memory."""


@dataclass(eq=False)
class Claim:
    """One request's promise of states. It ends with `features`, or as `failed`."""

    prompt: Tensor
    parent: "Claim | None"
    skipped: int
    features: Features | None = None
    failed: bool = False

    @property
    def ready(self) -> bool:
        """Whether the parent has ended."""
        return self.parent is None or self.parent.failed or self.parent.features is not None

    def can_serve(self) -> bool:
        """Whether its states are here, or can be expected soon."""
        claim: Claim | None = self
        for _ in range(LONGEST_WAIT):
            if claim is None or claim.features is not None:
                return True
            if claim.failed:
                return False
            claim = claim.parent
        return False

    def fail(self) -> None:
        self.failed = True

    def fulfil(self, own: Features) -> Features | None:
        """Put the parent's rows before those that came. None if the parent failed."""
        parent, self.parent = self.parent, None
        if parent is None:
            self.features = own
        elif parent.features is not None:
            self.features = replace(own, aux=(*parent.features.aux_rows(0, self.skipped), *own.aux))
        self.failed = self.features is None
        return self.features


class Prefixes:
    def __init__(self, recent: int = RECENT) -> None:
        self._recent: deque[Claim] = deque(maxlen=recent)
        self._lock = threading.Lock()

    def claim(self, prompt: list[int], most: int) -> Claim:
        """At `most` this many leading tokens are skipped."""
        claim = Claim(torch.tensor(prompt), None, 0)
        with self._lock:
            for earlier in self._recent:
                shared = min(common_prefix(claim.prompt, earlier.prompt), most)
                if shared >= max(claim.skipped + 1, FEWEST_SKIPPED) and earlier.can_serve():
                    claim.parent, claim.skipped = earlier, shared
            self._recent.append(claim)
        return claim
