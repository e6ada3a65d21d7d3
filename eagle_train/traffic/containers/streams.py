"""A file's bytes, decompressed, and its text, decoded."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

import zstandard

from eagle_train.errors import InputError
from eagle_train.traffic.containers.paths import STDIN
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, Unusable
from eagle_train.traffic.values import UNDECODABLE, is_too_large

MAX_GZIP_EXPANSION = 500
MAX_EXPANSION = 5000
"""Unlike gzip, the other codecs see far enough back to drop a repeated history altogether."""
EXPANSION_ALLOWANCE = 64 * 2**20
PREVIEW_CHARACTERS = 2**20

codecs.register_error("eagle_train", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def _zstd(file: Any) -> Any:
    return zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(file, read_across_frames=True)


_CODECS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _zstd,
    b"\xfd7zXZ\x00": lzma.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
}


class _Counted(io.RawIOBase):
    """Counts the bytes read from a file or a pipe, which cannot tell its position."""

    def __init__(self, file: Any) -> None:
        self._file, self.count = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)
        self.count += size
        return size


class Content(io.RawIOBase):
    """A file's bytes, decompressed within the limit on expansion. Damage ends them and sets a flag."""

    def __init__(self, name: str, file: Any) -> None:
        self._name, self._stored, self._count = name, _Counted(file), 0
        stored = io.BufferedReader(self._stored)
        self.codec = next(
            (codec for magic, codec in _CODECS.items() if stored.peek().startswith(magic)), None
        )
        self._source = self.codec(stored) if self.codec else stored
        self.damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        try:
            # Filled, so that `peek` sees enough; in steps, to keep what precedes the damage.
            while not self.damaged and filled < len(buffer):
                if not (size := self._source.readinto1(buffer[filled:])):
                    break
                filled += size
        except Exception:  # Each decompressor has errors of its own.
            self.damaged = True
        self._count += filled
        most = MAX_GZIP_EXPANSION if self.codec is gzip.open else MAX_EXPANSION
        if self._count > EXPANSION_ALLOWANCE + most * self._stored.count:
            raise InputError(
                f"{self._name} expands to more than {most:,} times its size",
                "If it really is a log, decompress it first.",
            )
        return filled


@contextmanager
def open_bytes(name: str) -> Iterator["io.BufferedReader[Content]"]:
    """The buffer is large enough for `peek` to show a whole preview in any encoding."""
    if name == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Nothing is piped to standard input", "Pipe a log in, or pass its path.")
    with ExitStack() as stack:
        try:
            file = (
                sys.stdin.buffer if name == STDIN else stack.enter_context(Path(name).expanduser().open("rb"))
            )
            content = Content(name, file)
        except OSError as error:
            raise InputError(
                f"Cannot read {name}: {error.strerror}", "Check the path and its permissions."
            ) from None
        yield io.BufferedReader(content, 4 * PREVIEW_CHARACTERS)


def decode(name: str, data: "io.BufferedReader[Any]") -> tuple[io.TextIOWrapper, str]:
    """The text, with every line ending as a newline, and a preview of its start."""
    start = data.peek()
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or start[257:262] == b"ustar":
        raise InputError(f"{name} is an archive or a workbook", "Unpack it, or save the sheet as CSV UTF-8.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer", "Fetch the real file with `git lfs pull`.")
    # A crash or a log's rotation leaves leading NULs, which are not UTF-32.
    encoding = "utf-8" if start.startswith(b"\0\0\0\0") else json.detect_encoding(start)
    preview = io.TextIOWrapper(io.BytesIO(start), encoding, "eagle_train").read(PREVIEW_CHARACTERS)
    if "\0" in preview[:256].partition("\n")[0] and '{"' not in preview:
        raise InputError(
            f"{name} is not a text or Parquet file", "Export the traffic as JSONL, CSV or Parquet."
        )
    return io.TextIOWrapper(data, encoding, "eagle_train"), preview


def lines(text: TextIO) -> Iterator[str | Unusable]:
    """Each line with its newline, or a fault in place of one that is too long to hold."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if not is_too_large(line):
            yield line
        else:
            while line and not line.endswith("\n"):
                line = text.readline(2**20)
            yield Unusable("too_long")


def most_lines(preview: str, test: Callable[[str], Any], share: float) -> bool:
    """Whether more than this share of a file's first lines pass the test."""
    first = [line for line in preview.split("\n", 200)[:200] if line.strip()]
    first = first[:-1] if len(preview) == PREVIEW_CHARACTERS and first[1:] else first
    return sum(bool(test(line)) for line in first) > share * len(first)
