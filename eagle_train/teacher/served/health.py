"""Whether a server is fit for requests. It is remembered from pass to pass, and shared by their threads."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from eagle_train.errors import InputError, failure_of
from eagle_train.progress import log
from eagle_train.teacher.served.attempt import Attempt
from eagle_train.teacher.served.counters import Work, has_worked, read_work
from eagle_train.teacher.served.http import Fault, Server, Unreachable, pause

PATIENCE: float = 40
"""Seconds without a sign of work, after which a server counts as hung."""
MOST_STRIKES = 3
MOST_RESTS = 4


def _in_background(job: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=job, args=arguments, daemon=True).start()


class Health:
    """A server is set aside when it fails `check`, is silent, or fails requests that others answer. It is used
    again once it passes `check`, which sends a short request of our own, and raises if that goes wrong."""

    def __init__(self, server: Server, check: Callable[[], None] = lambda: None) -> None:
        self.server, self._check = server, check
        self.awaited_for = server.settings.timeout
        """Seconds for which it may be out when no other server can take its place."""
        self.trouble: str | None = None
        """Why it is set aside."""
        self.out_since = 0.0
        self.recalled = self.vanished = -math.inf
        """When its requests were last taken from it, and when nothing last listened there."""
        self._lock, self._checking = threading.RLock(), threading.Lock()
        self._attempts: set[Attempt] = set()
        self._heard = self._back = self._checked = self._rested = self._next_check = (
            self._next_look
        ) = -math.inf
        self._alone = self._tended = -math.inf
        self._strikes = self._rests = 0
        self._slow: deque[tuple[float, float]] = deque(maxlen=8)
        """Long silences that ended in an answer: when, and how long."""
        self._work: Work = {}
        self._silenced = False

    @property
    def up(self) -> bool:
        return self.trouble is None

    @property
    def quiet(self) -> float:
        """Seconds for which we have waited for it with no sign of work."""
        with self._lock:
            starts = [since for each in self._attempts if (since := each.since) and not each.given_up]
        return time.monotonic() - max(self._heard, min(starts)) if starts else 0.0

    @property
    def patience(self) -> float:
        """One late answer may have been a hang that ended. Two show that the server is slow."""
        with self._lock:
            slow = sorted(length for when, length in self._slow if time.monotonic() - when < 10 * length)
        return 1.5 * slow[-2] if len(slow) > 1 else PATIENCE / 3 if self._rests else PATIENCE

    def began(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts.add(attempt)

    def heard(self, attempt: Attempt) -> None:
        with self._lock:
            now = time.monotonic()
            if (silence := now - max(self._heard, attempt.since or now)) > PATIENCE:
                self._slow.append((now, silence))
            self._heard = now

    def ended(self, attempt: Attempt, *, well: bool) -> None:
        with self._lock:
            self._attempts.discard(attempt)
            if well:
                self._strikes = self._rests = 0
                if self._silenced:
                    self._use_again()

    def strike(self, fault: Fault) -> None:
        """It passes the check, and yet failed a request that another server has now answered."""
        with self._lock:
            self._strikes += 1
            if self.up and self._strikes >= MOST_STRIKES:
                self._rest(f"it fails requests that other servers answer ({fault})", 1)

    def passes_check(self) -> bool:
        """After a fault: whether the request may be to blame. Faults that come together share one check."""
        asked = time.monotonic()
        mine = self._checking.acquire(timeout=PATIENCE)  # An earlier one may hang for good.
        try:
            if self.up and (self._checked < asked or not mine):
                self._checked = time.monotonic()
                self._try_check()
            return self.up
        finally:
            if mine:
                self._checking.release()

    def tend(self, team: list["Health"]) -> None:
        """Called often, by each pass that could use it. It never waits for the server."""
        quiet, now = self.quiet, time.monotonic()
        stand_in = any(each is not self and each.up and each.quiet < each.patience / 2 for each in team)
        with self._lock:
            # While the reader of the results was busy, nobody looked at the gauges.
            watched, self._tended = now - self._tended < PATIENCE / 4, now
            self._alone = self._alone if stand_in and watched else now
            # With nobody to take them, its requests stay until they time out. One that has only just answered may
            # be as slow as this one.
            replaceable = now - self._alone > PATIENCE / 4
            if quiet > self.patience + (0 if replaceable else self.server.settings.timeout):
                if self.up:
                    self._rest(f"it has shown no sign of work for {quiet:.0f} s", 2)
                    self._silenced = True
                self.recalled = now
            if quiet > PATIENCE / 10 and now >= self._next_look:
                self._next_look = now + PATIENCE / 10
                _in_background(self._look, min(PATIENCE / 4, self.server.settings.timeout))
            if not self.up and now >= max(self._next_check, self._rested if stand_in else now):
                # This check may hang too. The next then comes without it.
                self._next_check = now + max(PATIENCE / 2, (now - self.out_since) / 10)
                _in_background(self._try_again)

    def set_aside(self, trouble: str) -> None:
        with self._lock:
            if self.up and not self.server.closed:
                self.out_since = time.monotonic()
                self._next_check = self.out_since + pause(0)
                # Ranks above 0 show only errors, and one of them may be alone in meeting this.
                log.log(
                    logging.WARNING if os.environ.get("RANK", "0") == "0" else logging.ERROR,
                    "%s is set aside: %s. Its requests go to the other servers, if there are any. "
                    "It is tried again from time to time.",
                    *(self.server.url, trouble),
                )
            self.trouble = trouble

    def _rest(self, trouble: str, steps: int) -> None:
        """The check may not show this trouble, so each relapse keeps the server out for longer."""
        self.set_aside(trouble)
        self._rests = min(max(self._rests + 1, steps), MOST_RESTS)
        self._rested = time.monotonic() + PATIENCE / 40 * 4**self._rests

    def _use_again(self) -> None:
        with self._lock:
            if not self.up and not self.server.closed:
                log.info("%s answers, and is used again.", self.server.url)
                self.trouble, self._silenced = None, False
                self._heard = self._back = time.monotonic()

    def _failed(self, error: Exception) -> None:
        with self._lock:
            self.set_aside(str(error) if isinstance(error, Fault) else failure_of(error).cause)
            self._silenced = False
            if isinstance(error, Unreachable):
                self.recalled = self.vanished = time.monotonic()

    def _try_check(self) -> bool:
        began = time.monotonic()
        try:
            self._check()
        except Exception as error:
            if began > self._back:  # Else it hung while a later one passed.
                self._failed(error)
            return False
        self.server.sweep()
        return True

    def _try_again(self) -> None:
        if self._try_check():
            self._use_again()
        else:
            now = time.monotonic()
            self._next_check = min(self._next_check, now + pause((now - self.out_since) / 10))

    def _look(self, seconds: float) -> None:
        """A long prefill or a long reply is silent too, but moves the engine's gauges."""
        try:
            work = read_work(self.server, seconds)
        except Unreachable:
            self.passes_check()
        except (Fault, InputError):
            return
        else:
            if self.server.awaited and has_worked(self._work, work):
                self._heard = time.monotonic()
            self._work = work
