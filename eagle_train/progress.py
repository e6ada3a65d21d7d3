"""Messages and progress bars, all on stderr."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("eagle_train")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 30
SECONDS_OF_SILENCE: float = 60


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print(
            ("warning: " if warning else "") + record.getMessage(), style="yellow" if warning else None
        )


def show_messages(level: int) -> None:
    """For our own programs. One that imports the package sets up the `eagle_train` logger itself."""
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(level)


@dataclass(eq=False)
class _Wait:
    what: str | Callable[[], str]
    any_rank: bool = False
    is_bar: bool = False
    since: float = field(default_factory=time.monotonic)
    thread: int = field(default_factory=threading.get_ident)


class _Watchdog:
    """Breaks a long silence with the innermost wait of each thread."""

    def __init__(self) -> None:
        self._waits: list[_Wait] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._heard = 0.0
        self.relieved = False

    def hear(self, _: object = None) -> bool:
        self._heard = time.monotonic()
        return True

    @contextmanager
    def watch(self, wait: _Wait) -> Iterator[None]:
        with self._changed:
            if not self._waits:
                self._changed.notify()
            self._waits.append(wait)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._waits.remove(wait)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait(SECONDS_OF_SILENCE / 60 if self._waits else None)
                waits = list(self._waits)
            if not self.relieved and time.monotonic() - self._heard >= SECONDS_OF_SILENCE:
                self._speak(waits)

    def _speak(self, waits: list[_Wait]) -> None:
        now, rank = time.monotonic(), os.environ.get("RANK", "0")
        if rank != "0":  # It is always silent, so only a long wait is news.
            waits = [wait for wait in waits if wait.any_rank and now - wait.since >= SECONDS_OF_SILENCE]
        # A wait that has only just begun did not cause the silence.
        waits = [wait for wait in waits if now - wait.since >= SECONDS_OF_SILENCE / 10]
        waits = list({wait.thread: wait for wait in waits}.values())
        if not (innermost := [wait for wait in waits if not wait.is_bar] or waits):
            return
        names = dict.fromkeys(wait.what if isinstance(wait.what, str) else wait.what() for wait in innermost)
        what = ", and for ".join(list(names)[:3])
        waited = timedelta(seconds=round(now - min(wait.since for wait in innermost)))
        if rank == "0":
            log.info("Waiting for %s (%s so far).", what, waited)
        else:
            log.error("Rank %s is waiting for %s (%s so far).", rank, what, waited)
        self.hear()


_watchdog = _Watchdog()
log.addFilter(_watchdog.hear)


@contextmanager
def waiting(what: str | Callable[[], str], *, any_rank: bool = False) -> Iterator[None]:
    """After each minute of silence, say "Waiting for `what`". It must hold no traffic.

    Ranks above 0 say it only with `any_rank`, which is for a wait that rank 0 cannot know of.
    """
    with _watchdog.watch(_Wait(what, any_rank)):
        yield


@contextmanager
def child_speaks() -> Iterator[None]:
    """While a child process writes to our stderr, and names its own waits."""
    _watchdog.relieved = True
    try:
        yield
    finally:
        _watchdog.hear()
        _watchdog.relieved = False


def _status(done: float, fresh: float, total: float, unit: str, seconds: float) -> str:
    rate = fresh / max(seconds, 1e-9)
    left = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
    return f"{done:,.0f}/{total:,.0f} {unit}, {rate:,.2f}/s, {left} left"


@contextmanager
def track(label: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. Without a terminal, log a line now and then instead."""
    live = console.is_terminal and log.isEnabledFor(logging.INFO)
    columns = TextColumn(label, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
    before = done
    started = logged = time.monotonic()
    stalled = _Wait(lambda: f"progress in {label.lower()}, at {done:,}/{total:,} {unit}", is_bar=True)

    with Progress(*columns, console=console) if live else nullcontext() as bar, _watchdog.watch(stalled):
        task = bar.add_task("", total=total, completed=done) if bar else None

        def advance(amount: int) -> None:
            nonlocal done, logged
            done += amount
            now = stalled.since = time.monotonic()
            status = _status(done, done - before, total, unit, now - started)
            if bar and task is not None:
                bar.update(task, completed=done, description=status)
                _watchdog.hear()
            elif now - logged >= SECONDS_BETWEEN_LINES or done >= total:
                logged = now
                log.info("%s: %s", label, status)

        yield advance
