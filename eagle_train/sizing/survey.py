"""One pass over the requests, which tokenizes none: a few numbers for each, and a sample of every kind."""

import heapq
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress, count, groupby
from operator import attrgetter, ne
from typing import NamedTuple

from eagle_train.records import Request
from eagle_train.sizing.prefixes import PrefixSample
from eagle_train.sizing.template import Template
from eagle_train.sizing.text import Piece, bytes_of, weights_of

HELD_TOKENS, HELD_REQUESTS = 400_000, (4, 256)
"""A stratum holds requests of about that many tokens in all, within these counts."""
SIZE_STEP, DENSITY_STEP = 3, 1.3
"""The ratios between neighbouring strata, in tokens and in tokens a byte."""


class _Prefix(NamedTuple):
    """A prompt up to the end of one of its pieces."""

    hash: int = 0
    tokens: float = 0.0
    size: int = 1
    foreign: int = 0
    """The bytes outside ASCII."""


class Held(NamedTuple):
    """A request that may be tokenized. They are ordered by `rank`, which `row` makes unique."""

    rank: float
    row: int
    request: Request
    opening: tuple[int, Request]
    """Its conversation's first request, with its row."""


@dataclass
class Stratum:
    """Requests of a similar size and kind of text."""

    number: int
    room: int
    sample: list[Held] = field(default_factory=list)
    """Those with the largest keys, which are digests: a random sample, and the same in any order."""
    largest: list[Held] = field(default_factory=list)

    def offer(self, request: Request, opening: tuple[int, Request], row: int, tokens: float) -> None:
        keep = heapq.heappush if len(self.sample) < self.room else heapq.heappushpop
        keep(self.sample, Held(int(request.key[:12], 16), row, request, opening))
        keep(self.largest, Held(tokens, row, request, opening))


class Survey:
    """The columns have a row for each request, and their lengths are rough."""

    def __init__(self, requests: Iterable[Request], template: Template) -> None:
        self.template = template
        self.key, self.conversation, self.weight, self.trains = (
            bytearray(),
            array("i"),
            array("d"),
            array("b"),
        )
        self.stratum, self.prompt = array("i"), array("f")
        self.reply, self.limit = array("f"), array("i")
        """The length of a logged reply that is kept, and the request's own limit for another. Else 0."""
        self.strata: dict[tuple[int, ...], Stratum] = {}
        self.prefixes = PrefixSample()
        self._pieces: list[Piece] = []
        self._path = [_Prefix()]
        for conversation, (_, turns) in enumerate(groupby(requests, attrgetter("conversation"))):
            opening = None
            for request in turns:
                opening = opening or (len(self), request)
                self.conversation.append(conversation)
                self._add(request, opening)

    def __len__(self) -> int:
        return len(self.prompt)

    def _add(self, request: Request, opening: tuple[int, Request]) -> None:
        whole, reply = self._read(self.template.pieces(request)), request.logged_reply
        size = int(math.log(whole.tokens + 1, SIZE_STEP))
        kind = (
            size,
            round(math.log((whole.tokens + 1) / whole.size, DENSITY_STEP)),
            round(2 * whole.foreign / whole.size),
            isinstance(request.rendered, list),
            bool(request.tools),
            bool(reply),
            request is opening[1],
        )
        if kind not in self.strata:
            fewest, most = HELD_REQUESTS
            room = max(fewest, min(most, HELD_TOKENS // SIZE_STEP ** (size + 1)))
            self.strata[kind] = Stratum(len(self.strata), room)
        stratum = self.strata[kind]
        stratum.offer(request, opening, len(self), whole.tokens)
        self.key += bytes.fromhex(request.key)
        self.weight.append(request.weight)
        self.trains.append(request.split == "train")
        self.stratum.append(stratum.number)
        self.prompt.append(whole.tokens)
        self.reply.append(weights_of(bytes_of(reply), ids=False).sum() if reply else 0)
        self.limit.append(0 if reply else min(request.sampling.max_tokens or 0, 2**31 - 1))

    def _read(self, pieces: list[Piece]) -> _Prefix:
        """What the last request began with too is not read again, or a session would be quadratic."""
        differing = compress(count(), map(ne, pieces, self._pieces))
        shared = next(differing, min(len(pieces), len(self._pieces)))
        self._pieces, path = pieces, self._path
        del path[shared + 1 :]
        for piece in pieces[shared:]:
            data, last = bytes_of(piece), path[-1]
            weights = weights_of(data, ids=isinstance(piece, list))
            path.append(
                _Prefix(
                    self.prefixes.add(last.hash, data, weights, len(self)),
                    last.tokens + float(weights.sum()),
                    last.size + len(data),
                    last.foreign + len(data) - len(data.decode("ascii", "ignore")),
                )
            )
        return path[-1]
