"""Files that are read and written in pieces, and from which pieces are erased."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from eagle_train.files import atomic, partial_of

BYTES_AT_ONCE = 16 << 20
Span = tuple[int, int]


def _pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(BYTES_AT_ONCE, stop - at)) for at in range(start, stop, BYTES_AT_ONCE))


class RawFile:
    """One that is missing is empty until it is written. One without a path vanishes with the process."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._writable = path is None
        if path is None:
            with tempfile.TemporaryFile() as nameless:
                self._keep(os.dup(nameless.fileno()))
        elif path.exists():
            self._keep(os.open(path, os.O_RDONLY))

    def _keep(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def size(self) -> int:
        return 0 if self._descriptor is None else os.fstat(self._descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        return b"" if self._descriptor is None else os.pread(self._descriptor, size, offset)

    def write(self, offset: int, data: Any) -> None:
        if self.path and not self._writable:
            self._keep(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666))
            self._writable = True
        assert self._descriptor is not None
        left = memoryview(data)
        try:
            while left:
                done = os.pwrite(self._descriptor, left, offset)
                left, offset = left[done:], offset + done
        except OSError as error:
            error.filename = str(self.path or tempfile.gettempdir())
            raise

    def sync(self) -> None:
        if self._writable and self._descriptor is not None:
            os.fsync(self._descriptor)

    def copy_to(self, path: Path, spans: Iterable[Span]) -> None:
        """The pieces keep their offsets."""
        path.touch()
        copy = RawFile(path)
        for span in spans:
            for offset, size in _pieces(*span):
                copy.write(offset, self.read(offset, size))
        copy.sync()

    def written(self, spans: Iterable[Span]) -> Iterator[tuple[int, int]]:
        """The offsets and sizes of the pieces that are not all zeros."""
        for span in spans:
            for offset, size in _pieces(*span):
                if (data := self.read(offset, size)).count(0) < len(data):
                    yield offset, len(data)

    def blank(self, spans: Iterable[Span]) -> None:
        for offset, size in self.written(spans):
            self.write(offset, bytes(size))
        self.sync()


def keep_only(path: Path, spans: Iterable[Span]) -> None:
    """Erase the rest of a file. One that another run shares by a hard link is copied, and left to that run."""
    partial_of(path).unlink(missing_ok=True)
    if not (kept := sorted(spans)) or not path.exists():
        path.unlink(missing_ok=True)
        return
    file, (starts, stops) = RawFile(path), zip(*kept, strict=True)
    gaps, end = list(zip((0, *stops), starts, strict=False)), max(stops)
    if path.stat().st_nlink == 1:
        if end < file.size():
            os.truncate(path, end)
        file.blank(gaps)
    elif end < file.size() or any(file.written(gaps)):
        with atomic(path) as partial:
            file.copy_to(partial, kept)
