"""Count speculative rounds as vLLM does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


def play_rounds(runs: Sequence[int]) -> list[int]:
    """The drafts accepted in each round of one reply.

    `runs[i]` is how many drafts in a row would be right after reply token i. The prefill gives token 0, and
    each round gives its accepted drafts and one token more.
    """
    accepted: list[int] = []
    at = 0
    while at < len(runs):
        accepted.append(runs[at])
        at += runs[at] + 1
    return accepted


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    accepted: tuple[int, ...]
    """For each draft position, the rounds in which it was accepted."""

    @classmethod
    def of(cls, rounds: Iterable[int], k: int) -> "Acceptance":
        """From the number of drafts accepted in each round."""
        rounds = list(rounds)
        return cls(len(rounds), tuple(sum(count > position for count in rounds) for position in range(k)))

    @property
    def length(self) -> float:
        return 1 + sum(self.accepted) / max(self.rounds, 1)

    def figures(self) -> dict[str, Any]:
        return {
            "acceptance_length": self.length,
            "per_position": [count / max(self.rounds, 1) for count in self.accepted],
            "rounds": self.rounds,
            "k": len(self.accepted),
        }
