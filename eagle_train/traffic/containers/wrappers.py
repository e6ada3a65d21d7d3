"""What container runtimes put around a program's output: Docker's json-file, CRI, compose and kubectl."""

import io
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from eagle_train.traffic.containers.streams import PREVIEW_CHARACTERS, lines, most_lines
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, Unusable
from eagle_train.traffic.times import seconds, time_of
from eagle_train.traffic.values import parse

_COLOUR = r"(?:\x1b\[[\d;]*m)*"
_PREFIX = re.compile(
    rf"(?P<source>\[pod/\S+\] |{_COLOUR}[\w.@-]+(?:(?<=\d)| ) +\|{_COLOUR}(?: |$){_COLOUR})?"
    r"(?:(?P<time>\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) )(?:(?P<stream>std\w+) (?P<tag>[PF])(?: |$))?)?"
)


def _record(line: str) -> tuple[str, str, bool, int] | None:
    """A wrapped line's stream, its text, whether the next line of that stream goes on with it, and its time."""
    if line.startswith("{") and '"log"' in line:
        with suppress(Unusable, LookupError, AttributeError):
            row = parse(line)
            # Fluent Bit and Fluentd mark the parts. Docker leaves them without a newline.
            goes_on = "P" in (row.get("_p"), row.get("logtag")) or row.get("partial_last") == "false"
            goes_on |= row.keys() <= {"log", "stream", "time", "attrs"} and row["log"][-1:] != "\n"
            stream = repr((row.get("stream") or row["source"], row.get("kubernetes")))
            return stream, row["log"].rstrip("\n"), goes_on, time_of(row)
    if not (match := _PREFIX.match(line)) or not match[0]:
        return None
    # `docker logs --timestamps` repeats the time in front of each part of a long line, to the nanosecond.
    time = match["time"] or ""
    text = line[match.end() :].replace(time if len(time) > 30 else "", "")
    return f"{match['source']}{match['stream']}", text, match["tag"] == "P", seconds(time)


def is_wrapped(preview: str) -> bool:
    return most_lines(preview, _record, 0.5)


def _inner(text: TextIO, times: "array[int]") -> Iterator[bytes]:
    """One line for each wrapped one, so that they keep their numbers. Parts are joined at the last of them."""
    begun: dict[str, bytearray] = defaultdict(bytearray)
    for line in lines(text):
        line = "." * (MAX_ROW_CHARACTERS + 1) if isinstance(line, Unusable) else line.rstrip("\n")
        stream, part, goes_on, time = _record(line) or ("", line, False, 0)
        times.append(time)
        if len(begun[stream]) <= 2 * MAX_ROW_CHARACTERS:
            begun[stream] += part.rstrip("\r").replace("\r", " ").encode(errors="surrogateescape")
        yield b"\n" if goes_on else bytes(begun.pop(stream)) + b"\n"
    yield from (bytes(rest) + b"\n" for rest in begun.values())


class _Unwrapped(io.RawIOBase):
    def __init__(self, text: TextIO, times: "array[int]") -> None:
        self._lines, self._held = _inner(text, times), bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._held) < len(buffer) and (line := next(self._lines, b"")):
            self._held += line
        size = min(len(buffer), len(self._held))
        buffer[:size] = self._held[:size]
        del self._held[:size]
        return size


def unwrap(text: io.TextIOWrapper, times: "array[int]") -> "io.BufferedReader[Any]":
    if text.encoding.startswith("utf-8"):
        text.reconfigure(errors="surrogateescape")  # CRI splits a line even within a character.
    return io.BufferedReader(_Unwrapped(text, times), 4 * PREVIEW_CHARACTERS)
