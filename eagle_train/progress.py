"""Messages and progress bars, all on stderr."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("eagle_train")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SECONDS_BETWEEN_LINES = 30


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

    with Progress(*columns, console=console) if live else nullcontext() as bar:
        task = bar.add_task("", total=total, completed=done) if bar else None

        def advance(amount: int) -> None:
            nonlocal done, logged
            done += amount
            now = time.monotonic()
            status = _status(done, done - before, total, unit, now - started)
            if bar and task is not None:
                bar.update(task, completed=done, description=status)
            elif now - logged >= SECONDS_BETWEEN_LINES or done >= total:
                logged = now
                log.info("%s: %s", label, status)

        yield advance
