"""A run's traffic, read as often as it is needed."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from eagle_train.recipe.options import Locations, listed
from eagle_train.records import Request
from eagle_train.run.attempt import Run
from eagle_train.run.folder import IndexedRequest
from eagle_train.traffic import Traffic, open_traffic


class Requests(ExitStack):
    """The traffic and then the replay, without forgotten conversations, and each request once."""

    def __init__(self, run: Run, traffic: Locations, replay: Locations) -> None:
        super().__init__()
        self.run, self.paths = run, [part for part in (listed(traffic), listed(replay)) if part]

    @cached_property
    def sources(self) -> list[Traffic]:
        """Empty when the run has only another run's requests."""
        opened = partial(
            open_traffic, settings=self.run.recipe.traffic, hold_out=True, as_sent=self.run.as_sent
        )
        return [self.enter_context(opened(part)) for part in self.paths]

    @property
    def summary(self) -> dict[str, Any] | None:
        return self.sources[0].summary if self.sources else None

    def _tagged(self) -> Iterator[tuple[Request, bool]]:
        seen = set(self.run.forgotten)
        for at, source in enumerate(self.sources):
            for request in source.requests():
                if request.key not in seen and request.conversation not in self.run.forgotten:
                    seen.add(request.key)
                    yield request, at > 0

    def __iter__(self) -> Iterator[Request]:
        return (request for request, _ in self._tagged())

    def among(self, keys: set[str]) -> Iterator[Request]:
        return (request for request in self if request.key in keys)

    def index(self) -> list[IndexedRequest]:
        run = self.run
        if run.source and not self.sources:
            return [request for request in run.source.index if request.key not in run.forgotten]
        return [
            IndexedRequest.of(request, run.recipe, run.target, replay) for request, replay in self._tagged()
        ]
