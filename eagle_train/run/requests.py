"""A run's traffic, read as often as it is needed."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from eagle_train.files import digest
from eagle_train.recipe.options import Locations, listed
from eagle_train.records import Request
from eagle_train.run.attempt import Run
from eagle_train.run.folder import READING
from eagle_train.run.index import Index, IndexedRequest
from eagle_train.store.keys import Mask
from eagle_train.traffic import Traffic, open_traffic
from eagle_train.traffic.stamp import stamp_of


class Requests(ExitStack):
    """The traffic and then the replay, without forgotten conversations, and each request once."""

    are_branches = False

    def __init__(self, run: Run, traffic: Locations, replay: Locations) -> None:
        super().__init__()
        self.run, self.paths = run, [part for part in (listed(traffic), listed(replay)) if part]
        self.has_prompts = bool(self.paths)

    @cached_property
    def stamp(self) -> str | None:
        """Of the files and all else that decides the index. It is taken before they are read."""
        run, files = self.run, list(map(stamp_of, self.paths))
        settings = run.recipe.flat("traffic", "generate"), run.target.sampling.given(), run.as_sent, READING
        return digest([files, settings, sorted(run.forgotten)]) if files and None not in files else None

    @cached_property
    def _unchanged(self) -> dict[str, Any] | None:
        """What the run recorded, if reading the logs again would give its index again."""
        known = self.run.traffic
        return known if self.stamp and known and known["stamp"] == self.stamp else None

    @cached_property
    def sources(self) -> list[Traffic]:
        """Empty when the run has only another run's requests."""
        return list(filter(None, map(self._opened, self.paths)))

    def _opened(self, paths: list[str]) -> Traffic | None:
        run = self.run
        return self.enter_context(
            open_traffic(paths, run.recipe.traffic, hold_out=True, as_sent=run.as_sent, now=run.state.began)
        )

    @property
    def summary(self) -> dict[str, Any] | None:
        if self._unchanged:
            return self._unchanged["summary"]
        return self.sources[0].summary if self.sources else None

    @property
    def count(self) -> int:
        return len(self.run.index.own)

    def _tagged(self) -> Iterator[tuple[Request, bool]]:
        seen = set(self.run.forgotten)
        for at, source in enumerate(self.sources):
            for request in source.requests():
                if request.key not in seen and request.conversation not in self.run.forgotten:
                    seen.add(request.key)
                    yield request, at > 0

    def __iter__(self) -> Iterator[Request]:
        return (request for request, _ in self._tagged())

    def among(self, index: Index, rows: Mask) -> Iterator[Request]:
        """The logs are left unread if no row is wanted."""
        for request in self if rows.any() else ():
            if (at := index.place(request.key)) is not None and rows[at]:
                yield request

    def index(self) -> Index:
        run = self.run
        if run.source and not self.paths:
            index = run.source.index.own.changed(lambda kind: kind._replace(intake=0))
            return index.only(~index.having(run.forgotten_keys))
        if self._unchanged:
            return run.index.own
        return Index.of(self.indexed())

    def indexed(self) -> Iterator[IndexedRequest]:
        return (
            IndexedRequest.of(each, self.run.recipe, self.run.target, replay)
            for each, replay in self._tagged()
        )
