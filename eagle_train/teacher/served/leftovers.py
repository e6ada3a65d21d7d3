"""vLLM writes a request's states even if its answer never reaches us. We name each request, so as to find them."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from eagle_train.teacher.plugin.eagle_train_flight import being_written

SECONDS_TO_END = 3.0
"""For a server to end the requests on which we hang up."""
MOST_LOST = 4096


def _unfinished(lock: Path) -> bool:
    with suppress(OSError):  # It has been deleted meanwhile.
        return being_written(lock)
    return False


def _delete(files: list[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()


class Leftovers:
    """Of one client of one server. Other clients may share the folder."""

    def __init__(self) -> None:
        self.awaited: set[str] = set()
        self._lost: deque[str] = deque(maxlen=MOST_LOST)
        self._prefix, self._numbers = secrets.token_hex(8), count()
        self._lock = threading.Lock()

    @contextmanager
    def named(self) -> Iterator[str]:
        """The id for a request that is sent within."""
        self.awaited.add(name := f"{self._prefix}{next(self._numbers):08x}")
        try:
            yield name
        except BaseException:
            self.lose(name)
            raise
        finally:
            self.awaited.discard(name)

    def lose(self, name: str) -> None:
        with self._lock:
            self._lost.append(name)

    def _files(self, folder: Path) -> list[Path]:
        with suppress(OSError):
            return list(folder.glob(f"*cmpl-{self._prefix}*.safetensors*"))
        return []

    def delete_lost(self, folder: Path) -> None:
        with self._lock:
            lost = set(self._lost)
        if lost:
            _delete([file for file in self._files(folder) if file.name.split("-")[1] in lost])

    def delete_all(self, folder: Path) -> None:
        deadline = time.monotonic() + SECONDS_TO_END
        locks = [file for file in self._files(folder) if file.suffix == ".lock"]
        while any(map(_unfinished, locks)) and time.monotonic() < deadline:
            time.sleep(0.05)
        _delete(self._files(folder))
