"""Tokenize a bounded sample of a survey, to learn what its rough lengths are in the target's tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle_train.records import Request, Sample, Skip, common_prefix
from eagle_train.sizing.survey import Held, Survey
from eagle_train.sizing.text import GROUP_OF, GROUPS, bytes_of, weights_of

MEASURED_TOKENS = 2_000_000
COST_OF_A_CALL = 400
"""In tokens. It also bounds the number of short requests that are tokenized."""
Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Measured:
    """A request that the template took. Neither the context nor a token limit has been applied."""

    text: bytes
    as_ids: bool
    prompt: NDArray[np.int32]
    logged_reply: int

    def beyond(self, others: Iterable["Measured"]) -> list[float]:
        """What it does not share with the most similar of `others`: its tokens, then its rough length by group."""
        text = np.frombuffer(self.text, np.uint8)
        shared = [
            (
                common_prefix(text, np.frombuffer(other.text, np.uint8)),
                common_prefix(self.prompt, other.prompt),
            )
            for other in others
        ]
        size, tokens = max(shared, default=(0, 0))
        rough = np.bincount(GROUP_OF[text[size:]], weights_of(self.text[size:], ids=self.as_ids), GROUPS)
        return [len(self.prompt) - tokens, *rough]


def _by_group(real: Floats, rough: Floats) -> Floats:
    """Each group's rate over the mean one, by least squares. It stays near 1 where the sample has little of it."""
    mean, scale = real.sum() / max(rough.sum(), 1), (rough.sum(1) + 1) ** -0.5
    weighted, unexplained = rough * scale[:, None], (real / (mean or 1) - rough.sum(1)) * scale
    return (1 + np.linalg.solve(weighted.T @ weighted + np.eye(GROUPS), weighted.T @ unexplained)).clip(
        min=0.1
    )


class Calibration:
    """`measured` is by row, with None for a request that gives no sample. The rates are by stratum, but
    for `by_group`."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._stratum = np.asarray(survey.stratum)
        self.measured: dict[int, Measured | None] = {}
        drawn = self._draw()
        taken = {row: each for row in drawn if (each := self.measured[row])}
        rows = list(taken)
        self.usable = self._rates(list(drawn), [row in taken for row in drawn], [1] * len(drawn))
        self.prompt = self._rates(
            rows, [len(taken[row].prompt) for row in rows], np.asarray(survey.prompt)[rows]
        )
        self.reply = self._rates(
            rows, [taken[row].logged_reply for row in rows], np.asarray(survey.reply)[rows]
        )
        lengths = self._unshared(rows, drawn)
        self.by_group = _by_group(lengths[:, 0], lengths[:, 1:])
        self.unshared = self._rates(rows, lengths[:, 0], lengths[:, 1:] @ self.by_group)
        """A shared system prompt may be another kind of text than what follows it, so this has its own rate."""

    def measure(self, row: int, request: Request) -> Measured | None:
        if row not in self.measured:
            job, self.measured[row] = self._survey.template.jobs.plan(request), None
            if not isinstance(job, Skip):
                text, as_ids = (
                    b"".join(map(bytes_of, self._survey.template.pieces(request))),
                    isinstance(request.rendered, list),
                )
                reply = len(job.reply) if isinstance(job, Sample) else 0
                self.measured[row] = Measured(text, as_ids, np.array(job.prompt, np.int32), reply)
        return self.measured[row]

    def _cost(self, held: Held) -> float:
        rows = {held.row, held.opening[0]}
        return sum(self._survey.prompt[row] + COST_OF_A_CALL for row in rows if row not in self.measured)

    def _draw(self) -> dict[int, int]:
        """Rows, with their openings'. Each is from the stratum where it takes the most variance away for its cost."""
        survey, strata = self._survey, len(self._survey.strata)
        owners, _, weights = survey.prefixes.members()
        totals = (
            np.bincount(self._stratum, survey.prompt, strata),
            np.bincount(self._stratum[owners], weights, strata),
            np.bincount(self._stratum, minlength=strata),
        )
        shares = sum(total / max(total.sum(), 1) for total in totals)
        queue = [
            (place * (place + 1) * self._cost(held) / share**2 or -share, held)
            for stratum, share in zip(survey.strata.values(), np.atleast_1d(shares), strict=True)
            for place, held in enumerate(sorted(stratum.sample, reverse=True))
        ]
        drawn, left = {}, float(MEASURED_TOKENS)
        for _, held in sorted(queue):
            if (cost := self._cost(held)) <= left:
                left -= cost
                self.measure(held.row, held.request)
                self.measure(*held.opening)
                drawn[held.row] = held.opening[0]
        return drawn

    def _unshared(self, rows: list[int], openings: dict[int, int]) -> NDArray[Any]:
        """Each row's `beyond`. A later turn is set against its conversation's first, and a first
        against the other firsts: in the order of their text, the most similar one is beside it."""
        firsts = sorted((each.text, row) for row in set(openings.values()) if (each := self.measured[row]))
        order = [row for _, row in firsts]
        beside = {row: order[max(at - 1, 0) : at] + order[at + 1 : at + 2] for at, row in enumerate(order)}
        lengths = [
            each.beyond(filter(None, map(self.measured.get, beside.get(row, [openings[row]]))))
            for row in rows
            if (each := self.measured[row])
        ]
        return np.array(lengths).reshape(-1, 1 + GROUPS)

    def _rates(self, rows: list[int], real: Any, rough: Any) -> Floats:
        """A stratum that the sample missed has the rate of the whole."""
        real, rough = (
            np.bincount(self._stratum[rows], each, len(self._survey.strata)) for each in (real, rough)
        )
        overall = real.sum() / rough.sum() if rough.any() else 1
        return np.divide(real, rough, out=np.full(len(rough), overall, np.float32), where=rough > 0)
