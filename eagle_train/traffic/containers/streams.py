"""A file's bytes, decompressed, and its text, decoded."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.traffic.containers.paths import STDIN
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, Unusable
from eagle_train.traffic.values import UNDECODABLE

MAX_GZIP_EXPANSION = 500
MAX_EXPANSION = 5000
"""Unlike gzip, the other codecs see far enough back to drop a repeated history altogether."""
EXPANSION_ALLOWANCE = 64 * 2**20
_BLOCK = 2**20

codecs.register_error("eagle_train", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def _zstd(packed: Any) -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(packed, read_across_frames=True)


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


class Stream(io.RawIOBase):
    """Bytes whose start can be looked at first, even in a pipe. Damage ends the stream and sets a flag."""

    def __init__(self, name: str, source: Any, packed: "Stream | None" = None) -> None:
        self._name, self._source, self.packed = name, source, packed
        self.count = 0
        self.damaged = False
        self.head = b""
        while len(self.head) < 4096 and (more := self._pull(4096)):
            self.head += more
        self._unread = self.head

    def _pull(self, size: int) -> bytes:
        try:
            data: bytes = b"" if self.damaged else self._source.read1(size)
        except Exception:  # Each decompressor has errors of its own.
            self.damaged, data = True, b""
        self.count += len(data)
        most = MAX_GZIP_EXPANSION if isinstance(self._source, gzip.GzipFile) else MAX_EXPANSION
        if self.packed and self.count > EXPANSION_ALLOWANCE + most * self.packed.count:
            raise InputError(
                f"{self._name} expands to more than {most:,} times its size",
                "If it really is a log, decompress it first.",
            )
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        data = data or self._pull(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_stream(name: str) -> Iterator[Stream]:
    with ExitStack() as stack:
        if name == STDIN and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("Nothing is piped to standard input", "Pipe a log in, or pass its path.")
        try:
            source = (
                sys.stdin.buffer if name == STDIN else stack.enter_context(Path(name).expanduser().open("rb"))
            )
        except OSError as error:
            raise InputError(
                f"Cannot read {name}: {error.strerror}", "Check the path and its permissions."
            ) from None
        stream = Stream(name, source)
        for magic, decompressor in _DECOMPRESSORS.items():
            if stream.head.startswith(magic):
                stream = Stream(name, stack.enter_context(decompressor(io.BufferedReader(stream))), stream)
                break
        yield stream


class Text:
    """Decoded text with every line ending as a newline. `head` is its first block."""

    def __init__(self, source: io.TextIOWrapper) -> None:
        self._source = source
        self.head = source.read(_BLOCK)
        self._unread = self.head

    def read(self, size: int = _BLOCK) -> str:
        unread, self._unread = self._unread, ""
        return unread or self._source.read(size)

    def _line_batches(self) -> Iterator[Sequence[str | Unusable]]:
        pieces: list[str] = []
        length = 0
        while block := self.read():
            first, *rest = block.split("\n")
            length += len(first)
            pieces = [*pieces, first] if length <= MAX_ROW_CHARACTERS else []
            if rest:
                yield ["".join(pieces) if pieces else Unusable("too_long")]
                pieces = [rest.pop()]
                length = len(pieces[0])
                yield rest
        if length:
            yield ["".join(pieces) if pieces else Unusable("too_long")]

    def lines(self) -> Iterator[str | Unusable]:
        """Lines without their endings, and a fault in place of one that is too long to hold."""
        return chain.from_iterable(self._line_batches())


def _encoding(head: bytes) -> str:
    encoding = json.detect_encoding(head)
    # Stray NULs, as a crash leaves them, are not UTF-16: real UTF-16 has one in each line ending.
    if encoding.endswith(("-le", "-be")) and head.startswith(b"\0\0\0\0"):
        return "utf-8"
    return encoding


def read_text(name: str, stream: Stream) -> Text:
    head = stream.head
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or head[257:262] == b"ustar":
        raise InputError(f"{name} is an archive or a workbook", "Unpack it, or save the sheet as CSV UTF-8.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer", "Fetch the real file with `git lfs pull`.")
    text = Text(io.TextIOWrapper(io.BufferedReader(stream, _BLOCK), _encoding(head), "eagle_train"))
    if "\0" in text.head[:256].partition("\n")[0] and '{"' not in text.head:
        raise InputError(
            f"{name} is not a text or Parquet file", "Export the traffic as JSONL, CSV or Parquet."
        )
    return text
