"""Keep several servers busy, and move the requests of one that fails or hangs to the others."""

import random
import threading
import time
import traceback
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from eagle_train.errors import EagleTrainError
from eagle_train.processes import stop_requested
from eagle_train.progress import waiting
from eagle_train.teacher.served.attempt import current
from eagle_train.teacher.served.errand import Errand, Try
from eagle_train.teacher.served.health import Health
from eagle_train.teacher.served.http import Fault, Server

Task = TypeVar("Task")
Result = TypeVar("Result")
TICK = 0.05
_ENDED = object()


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
        self._events: SimpleQueue[tuple[Try, Any]] = SimpleQueue()
        self._open: set[Errand] = set()
        self._queue: list[Errand] = []
        self._active: dict[Try, Health] = {}
        self._random, self._next_tending, self._over = random.Random(), 0.0, False

    def results(self) -> Iterator[Any]:
        try:
            while event := self._next_event():
                attempt, result = event
                errand = attempt.errand
                if result is _ENDED:
                    yield from self._ended(attempt)
                elif attempt.won or (errand in self._open and self._wins(attempt)):
                    yield result
        finally:
            self._over = True
            for attempt in self._active:
                attempt.give_up()
            self._release()

    def _serve(self, attempt: Try) -> None:
        """In a daemon thread, which a ThreadPoolExecutor's are not, so that Ctrl-C need not wait for a long reply."""
        health = attempt.health
        current.set(attempt)
        try:
            for result in self.work(health.server, attempt.errand.task, attempt.held):
                health.heard(attempt)
                self._events.put((attempt, result))
        except Fault as fault:  # Its traceback is part of a cycle, and would keep the pass's states.
            traceback.clear_frames(fault.__traceback__)
            attempt.error = type(fault)(*fault.args)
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

    def _next_event(self) -> tuple[Try, Any] | None:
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
                "Finished work is kept. Once it is up, run the same command. To wait longer, raise server.timeout.",
            )

    def _dispatch(self) -> None:
        loads = Counter(self._active.values())
        self._queue = [errand for errand in self._queue if not self._start(errand, loads)]
        while len(self._queue) < self.concurrency and (numbered := next(self.tasks, None)):
            self._open.add(errand := Errand(*numbered))
            if not self._start(errand, loads):
                self._queue.append(errand)

    def _up(self) -> list[Health]:
        return [each for each in list(self.servers) if each.up]

    def _start(self, errand: Errand, loads: Counter[Health]) -> bool:
        up = self._up()
        if all(loads[each] >= self.concurrency for each in up):
            return False
        if not (free := [each for each in errand.choices(up) if loads[each] < self.concurrency]):
            return False
        # Short passes must not all start with the same server.
        health = min(free, key=lambda each: (loads[each], self._random.random()))
        errand.tries.append(attempt := Try(errand, health))
        self._active[attempt] = health
        loads[health] += 1
        health.began(attempt)
        threading.Thread(target=self._serve, args=(attempt,), daemon=True).start()
        return True

    def _wins(self, attempt: Try) -> bool:
        errand = attempt.errand
        if errand.answered:
            return False
        errand.answered = attempt.won = True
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

    def _give_up(self, attempt: Try) -> None:
        self._active.pop(attempt, None)
        attempt.give_up()

    def _ask_again(self, errand: Errand) -> None:
        """Never after a result: a reply is kept, and its missing states are left to the caller."""
        if errand.answered:
            self._open.discard(errand)
        else:
            insort(self._queue, errand, key=lambda each: each.number)

    def _ended(self, attempt: Try) -> Iterator[Any]:
        errand, error = attempt.errand, attempt.error
        attempt.held.close()
        errand.tries.remove(attempt)
        self._active.pop(attempt, None)
        if attempt.given_up:
            return
        if error and not isinstance(error, Fault):
            raise error
        if not isinstance(error, Fault) or errand.answered:
            self._open.discard(errand)
        elif errand.deserves_another(attempt, error, self._up()):
            self._ask_again(errand)
        else:
            self._open.discard(errand)
            yield self.skip(errand.task, error)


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
