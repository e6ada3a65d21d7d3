"""Keep several servers busy, and move the requests of one that fails or hangs to the others."""

import random
import threading
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from eagle_train.errors import EagleTrainError
from eagle_train.processes import stop_requested
from eagle_train.progress import waiting
from eagle_train.teacher.served.attempt import Attempt, current
from eagle_train.teacher.served.health import Health
from eagle_train.teacher.served.http import Fault, Refused, Server, Transient, Unreachable, back_off

Task = TypeVar("Task")
Result = TypeVar("Result")
TICK = 0.05
MOST_OUTAGES = 5
"""A task that was on a server at so many of its failures may be their cause."""
_ENDED = object()


@dataclass(eq=False)
class _Errand:
    """A task, until it has its results or is skipped."""

    number: int
    task: Any
    tries: list["_Try"] = field(default_factory=list)
    """Those whose threads still run."""
    winner: "_Try | None" = None
    """The first to give a result. Only its results are passed on."""
    faults: list[tuple[Health, Fault]] = field(default_factory=list)
    """On servers that passed their check."""
    outages: int = 0
    not_before: float = 0.0


class _Try(Attempt):
    def __init__(self, errand: _Errand, health: Health) -> None:
        super().__init__()
        self.errand, self.health, self.began = errand, health, time.monotonic()
        self.error: BaseException | None = None
        self.server_passed = False

    def may_answer(self) -> bool:
        """While it may, a copy on the same server would only double the work."""
        age = time.monotonic() - self.began
        return (
            self.since is not None
            and self.health.vanished < self.began
            and age < self.health.server.settings.timeout
        )


def _raise(task: Any, fault: Fault) -> Any:
    raise fault


@dataclass
class _Pass:
    """All but `_serve` runs in the thread that reads the results."""

    servers: Sequence[Health]
    tasks: Iterator[tuple[int, Any]]
    work: Callable[[Server, Any, ExitStack], Iterable[Any]]
    concurrency: int
    skip: Callable[[Any, Fault], Any]

    def __post_init__(self) -> None:
        self._events: SimpleQueue[tuple[_Try, Any]] = SimpleQueue()
        self._open: set[_Errand] = set()
        self._queue: list[_Errand] = []
        self._active: dict[_Try, Health] = {}
        self._random, self._next_tending, self._over = random.Random(), 0.0, False

    def results(self) -> Iterator[Any]:
        try:
            while event := self._next_event():
                attempt, result = event
                errand = attempt.errand
                if result is _ENDED:
                    yield from self._ended(attempt)
                elif errand.winner is attempt or (errand in self._open and self._wins(attempt)):
                    yield result
        finally:
            self._over = True
            for attempt in self._active:
                attempt.give_up()
            self._release()

    def _serve(self, attempt: _Try) -> None:
        """In a daemon thread, which a ThreadPoolExecutor's are not, so that Ctrl-C need not wait for a long reply."""
        health = attempt.health
        current.set(attempt)
        try:
            for result in self.work(health.server, attempt.errand.task, attempt.held):
                health.heard(attempt)
                self._events.put((attempt, result))
        except BaseException as error:
            attempt.error = error
        attempt.server_passed = isinstance(attempt.error, Fault) and health.passes_check()
        health.ended(attempt, well=attempt.error is None)
        self._events.put((attempt, _ENDED))
        if self._over:
            self._release()

    def _release(self) -> None:
        """Other passes share the budget, so what is held must come back even after this one has ended."""
        with suppress(Empty):
            while True:
                attempt, result = self._events.get_nowait()
                if result is _ENDED:
                    attempt.held.close()

    def _next_event(self) -> tuple[_Try, Any] | None:
        with waiting(self._awaited, any_rank=True):
            while True:
                if self._open and time.monotonic() >= self._next_tending:
                    self._tend()
                self._dispatch()
                if not self._open:
                    return None
                with suppress(Empty):
                    return self._events.get(timeout=TICK)

    def _awaited(self) -> str:
        servers = list(self.servers)
        if not any(each.up for each in servers):
            left = timedelta(seconds=round(max(self._time_left(servers), 0)))
            names = " or ".join(f"{each.server.url} ({each.trouble})" for each in servers)
            return f"{names} to come back, for {left} more"
        loads = Counter(list(self._active.values()))
        return (
            ", ".join(f"{count} requests on {each.server.url}" for each, count in loads.items()) or "a retry"
        )

    @staticmethod
    def _time_left(servers: list[Health]) -> float:
        return max(each.out_since + each.awaited_for for each in servers) - time.monotonic()

    def _tend(self) -> None:
        self._next_tending, servers = time.monotonic() + TICK, list(self.servers)
        for health in servers:
            health.tend(servers)
        for attempt, health in list(self._active.items()):
            if attempt.began < health.recalled or (not health.up and attempt.since is None):
                self._give_up(attempt)
                self._ask_again(attempt.errand)
        if stop_requested.is_set() and not any(each.up and each.quiet < each.patience for each in servers):
            raise KeyboardInterrupt
        if any(each.up for each in servers):
            return
        if self._time_left(servers) < 0 or all(each.server.closed for each in servers):
            raise EagleTrainError(
                "; ".join(f"{each.server.url} has stopped answering ({each.trouble})" for each in servers),
                "Finished work is kept. Restart it, then run the same command. To wait longer, raise server.timeout.",
            )

    def _dispatch(self) -> None:
        loads = Counter(self._active.values())
        self._queue = [errand for errand in self._queue if not self._start(errand, loads)]
        while len(self._queue) < self.concurrency and (numbered := next(self.tasks, None)):
            self._open.add(errand := _Errand(*numbered))
            if not self._start(errand, loads):
                self._queue.append(errand)

    def _start(self, errand: _Errand, loads: Counter[Health]) -> bool:
        up = [each for each in list(self.servers) if each.up]
        if not (free := [each for each in up if loads[each] < self.concurrency]):
            return False
        taken = {attempt.health for attempt in errand.tries if attempt.may_answer()}
        failures = Counter(health for health, _ in errand.faults)
        fewest = min((failures[each] for each in up if each not in taken), default=0)
        free = [each for each in free if each not in taken and failures[each] == fewest]
        if not free or (fewest and time.monotonic() < errand.not_before):
            return False
        # Short passes must not all start with the same server.
        health = min(free, key=lambda each: (loads[each], self._random.random()))
        errand.tries.append(attempt := _Try(errand, health))
        self._active[attempt] = health
        loads[health] += 1
        health.began(attempt)
        threading.Thread(target=self._serve, args=(attempt,), daemon=True).start()
        return True

    def _wins(self, attempt: _Try) -> bool:
        errand = attempt.errand
        if errand.winner:
            return False
        errand.winner = attempt
        for rival in errand.tries:
            if rival is not attempt:
                self._give_up(rival)
        for health, fault in dict(errand.faults).items():
            if health is not attempt.health:
                health.strike(fault)
        if errand in self._queue:
            self._queue.remove(errand)
        if attempt.given_up:
            self._open.discard(errand)
        return True

    def _give_up(self, attempt: _Try) -> None:
        self._active.pop(attempt, None)
        attempt.give_up()

    def _ask_again(self, errand: _Errand) -> None:
        """Never after a result: a reply is kept, and its missing states are left to the caller."""
        if errand.winner:
            self._open.discard(errand)
        else:
            insort(self._queue, errand, key=lambda each: each.number)

    def _ended(self, attempt: _Try) -> Iterator[Any]:
        errand, error = attempt.errand, attempt.error
        attempt.held.close()
        errand.tries.remove(attempt)
        self._active.pop(attempt, None)
        if attempt.given_up:
            return
        if error and not isinstance(error, Fault):
            raise error
        if not isinstance(error, Fault) or errand.winner:
            self._open.discard(errand)
        elif self._deserves_another(attempt, error):
            self._ask_again(errand)
        else:
            self._open.discard(errand)
            yield self.skip(errand.task, error)

    def _deserves_another(self, attempt: _Try, fault: Fault) -> bool:
        errand = attempt.errand
        if not attempt.server_passed:
            errand.outages += not isinstance(fault, Unreachable)
            return errand.outages < MOST_OUTAGES
        errand.faults.append((attempt.health, fault))
        errand.not_before = time.monotonic() + back_off(len(errand.faults))
        if isinstance(fault, Transient) and len(errand.faults) <= attempt.health.server.settings.retries:
            return True
        # Before the request is blamed, a second server has its say.
        others = any(each.up and each is not attempt.health for each in list(self.servers))
        return others and len(dict(errand.faults)) == 1 and not isinstance(fault, Refused)


def run_all(
    servers: Sequence[Health],
    tasks: Iterable[Task],
    work: Callable[[Server, Task, ExitStack], Iterable[Result]],
    concurrency: int,
    skip: Callable[[Task, Fault], Result] = _raise,
) -> Iterator[Result]:
    """Yield results as they come. What `work` puts on its ExitStack is held until its results have been used.

    A task may run on several servers, and only one's results are passed on. `skip` gives the result of a task that
    is itself at fault. `servers` may shrink meanwhile.
    """
    return _Pass(servers, enumerate(tasks), work, concurrency, skip).results()
