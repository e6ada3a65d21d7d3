"""One server's try at one task. It runs in a thread of its own, and the pool may stop waiting for it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar


class GivenUp(Exception):
    """The attempt was given up before its request was sent."""


class Attempt:
    def __init__(self) -> None:
        self.held = ExitStack()
        """Closed once its results have been used."""
        self.since: float | None = time.monotonic()
        """From when it has waited for its server. None while it waits for us."""
        self.given_up = False
        self._releases: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def sign_of_work(self) -> None:
        """Its server has shown one, short of a result."""

    def give_up(self) -> None:
        """Free what others may wait for. The thread goes on, so that it deletes the states of a late answer."""
        with self._lock:
            releases, self._releases, self.given_up = self._releases, [], True
        for release in releases:
            release()

    def on_giving_up(self, release: Callable[[], None]) -> None:
        with self._lock:
            if not self.given_up:
                self._releases.append(release)
                return
        release()
        raise GivenUp


current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def on_giving_up(release: Callable[[], None]) -> None:
    """Have `release` called if this thread's attempt is given up."""
    if attempt := current.get():
        attempt.on_giving_up(release)


def sign_of_work() -> None:
    (current.get() or Attempt()).sign_of_work()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For a wait that is not the server's doing."""
    attempt = current.get() or Attempt()
    attempt.since = None
    try:
        yield
    finally:
        attempt.since = time.monotonic()
