"""CSV and its relatives, as spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TextIO

from eagle_train.traffic.containers.streams import lines
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, Unusable
from eagle_train.traffic.values import UNDECODABLE, field_name

IsHeader = Callable[[Sequence[str]], bool]
_TITLE_LINES = 30
_ONE_COLUMN = "\x1f"


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    padded: bool
    """A space follows each delimiter."""


def find_header(preview: str, is_header: IsHeader) -> Header | None:
    """The first line that, under some delimiter, names the columns of a known format."""
    for number, line in enumerate(preview.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        if len(line) > 2**16 or "{" in line:
            return None
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names):
                return Header(number, delimiter if names[1:] else _ONE_COLUMN, names, f"{delimiter} " in line)
    return None


def _row(cells: list[str], names: list[str]) -> dict[str, str] | Unusable:
    if any(UNDECODABLE in cell for cell in cells):
        return Unusable("not_utf8")
    # A cell under no heading is the rest of a text whose delimiter was not quoted.
    if any(cell.strip() for cell in cells[len(names) :]):
        return Unusable("malformed")
    row = dict.fromkeys(names, "")
    for name, cell in zip(names, cells, strict=False):
        row[name] = row[name] or cell
    return row


def _are_rows(held: list[str], header: Header) -> bool:
    """Whether a quoted cell's lines are really rows, between two stray quotes. Prose, too, has commas."""
    if len(header.names) == 1 or len(held) < (3 if header.delimiter == "\t" else 10) or held[-1][0] == '"':
        return False
    fit = [
        line.count(header.delimiter) == len(header.names) - 1 and line[0] != "\t"
        for line in held
        if line.strip()
    ]
    return fit[0] and fit[-1] and sum(fit) >= 0.8 * len(fit)


def rows(text: TextIO, header: Header) -> Iterator[tuple[int, Any]]:
    """A stray quote costs at most its own row: the lines that it swallowed are read again."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    names = [field_name(name) for name in header.names]
    while not names[-1]:
        names.pop()
    fresh, number = islice(lines(text), header.line, None), header.line + 1
    again: deque[str] = deque()
    held: list[str] = []

    def source() -> Iterator[str]:
        size = 0
        # A quoted cell would have stopped the stray one, so only the last line that it swallowed can begin one.
        while not (held and again) and (line := again.popleft() if again else next(fresh, "")):
            held.append("\n" if isinstance(line, Unusable) else line.lstrip("\ufeff\x1a") or "\n")
            # Each line and each cell is an object of its own.
            size = size * (len(held) > 1) + len(held[-1]) * (1 if held[-1].isascii() else 3) + 16
            size += 4 * held[-1].count(header.delimiter)
            if isinstance(line, Unusable) or size > MAX_ROW_CHARACTERS // 2:
                raise Unusable("too_long")
            yield held[-1]

    reader = None
    while True:
        reader = reader or csv.reader(
            source(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
        )
        number, is_again = number + len(held), bool(again)
        held.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
            if _are_rows(held, header):
                raise csv.Error
        except (csv.Error, Unusable) as fault:
            again.extendleft(reversed(held[1:]))
            del held[1:]
            reader, is_again = None, True
            cells = held[0].rstrip("\n").split(header.delimiter, len(header.names))
            # Only where no cell can hold the delimiter is a quote plainly part of the text.
            if isinstance(fault, Unusable) or header.delimiter not in ("\t", _ONE_COLUMN):
                yield number, Unusable(fault.reason if isinstance(fault, Unusable) else "malformed")
                continue
        if any(cell.strip() for cell in cells) and cells not in (header.names, ["```"]):
            is_fragment = is_again and len(cells) < len(names)
            yield number, Unusable("malformed") if is_fragment else _row(cells, names)
