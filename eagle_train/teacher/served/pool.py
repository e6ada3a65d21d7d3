"""Keep several servers busy, within a bound on requests and on bytes."""

import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue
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
            self._changed.wait_for(lambda: size == 0 or self.used == 0 or self.used + size <= self.limit)
            self.used += size
        try:
            yield
        finally:
            with self._changed:
                self.used -= size
                self._changed.notify_all()


@dataclass
class _Attempt:
    """One server's try at a task. It follows the task's results through the queue."""

    server: Server
    task: Any
    held: ExitStack
    error: BaseException | None = None


def run_all(
    servers: Sequence[Server],
    tasks: Iterable[Task],
    work: Callable[[Server, Task, ExitStack], Iterable[Result]],
    concurrency: int,
) -> Iterator[Result]:
    """Yield results as they come. What `work` puts on its ExitStack is held until its results have been used.

    The tasks of a server that dies go to the others. The threads are daemons, which a ThreadPoolExecutor's
    are not, so that Ctrl-C need not wait for a long reply.
    """
    todo: SimpleQueue[Any] = SimpleQueue()
    done: SimpleQueue[Any] = SimpleQueue()
    alive = {server for server in servers if not server.lost} or set(servers)
    # The first thread gets the first task, so short lists must not all start with the same server.
    workers = random.Random().sample(list(alive), len(alive)) * concurrency

    def serve(server: Server) -> None:
        while (task := todo.get()) is not _STOP:
            attempt = _Attempt(server, task, ExitStack())
            try:
                if server not in alive:
                    raise Unreachable
                for result in work(server, task, attempt.held):
                    done.put(result)
            except BaseException as error:
                attempt.error = error
            done.put(attempt)
            if not alive:  # The pass is over, and nobody else reads the queue.
                _release(done)
            if isinstance(attempt.error, Unreachable):
                return

    for server in workers:
        threading.Thread(target=serve, args=(server,), daemon=True).start()
    waiting, pending = iter(tasks), 0
    try:
        while True:
            for task in islice(waiting, 2 * len(workers) - pending):
                todo.put(task)
                pending += 1
            if not pending:
                return
            event = done.get()
            if not isinstance(event, _Attempt):
                yield event
                continue
            event.held.close()
            if isinstance(event.error, Unreachable):
                _drop(event.server, alive)
                todo.put(event.task)
            elif event.error:
                raise event.error
            else:
                pending -= 1
    finally:
        alive.clear()
        _release(done)
        for _ in workers:
            todo.put(_STOP)


def _release(done: SimpleQueue[Any]) -> None:
    """Other passes share the budget, so what is held must come back even after this one has failed."""
    with suppress(Empty):
        while True:
            if isinstance(event := done.get_nowait(), _Attempt):
                event.held.close()


def _drop(server: Server, alive: set[Server]) -> None:
    if alive == {server}:
        raise EagleTrainError(
            f"{server.url} has stopped answering",
            "Finished replies are kept. Restart it, then run the same command.",
        )
    if server in alive:
        alive.remove(server)
        server.lost = True
        log.warning("%s has stopped answering. Its requests go to the other servers.", server.url)
