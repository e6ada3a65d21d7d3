"""Keep several servers busy, within a bound on requests and on bytes."""

import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.progress import log
from eagle_train.teacher.served.http import Server, Unreachable

Task = TypeVar("Task")
Result = TypeVar("Result")
_STOP = object()


class ByteBudget:
    def __init__(self, limit: float, cap: float = math.inf) -> None:
        """One request alone may pass `limit`. Nothing may pass `cap`."""
        self.limit, self.cap, self.used = min(limit, cap), cap, 0
        self._changed = threading.Condition()

    def check(self, size: int) -> None:
        if size > self.cap:
            raise InputError(
                f"One request's states take {size / 1e9:,.3g} GB, and store.max_gb leaves {self.cap / 1e9:,.3g} GB for them",
                f"Make store.max_gb at least {math.ceil(10 * size / self.cap) / 10:g} times as large, and run again.",
            )

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        """Wait for room."""
        self.check(size)
        with self._changed:
            self._changed.wait_for(lambda: self.used == 0 or self.used + size <= self.limit)
            self.used += size
        try:
            yield
        finally:
            with self._changed:
                self.used -= size
                self._changed.notify_all()


@dataclass(frozen=True)
class _Ended:
    held: ExitStack
    error: BaseException | None = None
    lost: tuple[Server, Any] | None = None


def run_all(
    servers: Sequence[Server],
    tasks: Iterable[Task],
    work: Callable[[Server, Task, ExitStack], Iterable[Result]],
    concurrency: int,
    dead: set[Server] | None = None,
) -> Iterator[Result]:
    """Yield results as they come. What `work` puts on its ExitStack is held until its results have been used.

    A server that dies is added to `dead`, and its tasks go to the others. The threads are daemons,
    so that Ctrl-C need not wait for a long reply.
    """
    todo: SimpleQueue[Any] = SimpleQueue()
    done: SimpleQueue[Any] = SimpleQueue()
    dead = set() if dead is None else dead
    alive = set(servers) - dead or set(servers)
    slots = len(alive) * concurrency

    over, posting = threading.Event(), threading.Lock()

    def end(event: _Ended) -> None:
        """Other passes share the budget, so what is held must come back even after this one has failed."""
        with posting:
            event.held.close() if over.is_set() else done.put(event)

    def serve(server: Server) -> None:
        while (task := todo.get()) is not _STOP:
            held = ExitStack()
            try:
                if server not in alive:
                    raise Unreachable
                for result in work(server, task, held):
                    done.put(result)
                end(_Ended(held))
            except Unreachable:
                end(_Ended(held, lost=(server, task)))
                return
            except BaseException as error:
                end(_Ended(held, error))

    # The first thread gets the first task, so short lists must not all start with the same server.
    for server in random.Random().sample(list(alive), len(alive)) * concurrency:
        threading.Thread(target=serve, args=(server,), daemon=True).start()
    waiting, pending = iter(tasks), 0
    try:
        while True:
            while pending < 2 * slots and (task := next(waiting, _STOP)) is not _STOP:
                todo.put(task)
                pending += 1
            if not pending:
                return
            event = done.get()
            if not isinstance(event, _Ended):
                yield event
                continue
            event.held.close()
            if event.error:
                raise event.error
            if event.lost:
                _drop(event.lost[0], alive)
                dead.add(event.lost[0])
                todo.put(event.lost[1])
            else:
                pending -= 1
    finally:
        alive.clear()
        with posting:
            over.set()
        while not done.empty():
            if isinstance(event := done.get(), _Ended):
                event.held.close()
        for _ in range(slots):
            todo.put(_STOP)


def _drop(server: Server, alive: set[Server]) -> None:
    if alive == {server}:
        raise EagleTrainError(
            f"{server.url} has stopped answering",
            "Finished replies are kept. Restart it, then run the same command.",
        )
    if server in alive:
        alive.remove(server)
        log.warning("%s has stopped answering. Its requests go to the other servers.", server.url)
