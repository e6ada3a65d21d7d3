"""CSV and its relatives, as spreadsheets save them."""

import csv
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
        if len(line) > 2**16 or line.lstrip().startswith("{"):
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


def rows(text: TextIO, header: Header) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    names = [field_name(name) for name in header.names]
    while not names[-1]:
        names.pop()
    too_long = False

    def body() -> Iterator[str]:
        nonlocal too_long
        for line in islice(lines(text), header.line, None):
            too_long |= isinstance(line, Unusable)
            yield "\n" if isinstance(line, Unusable) else line.lstrip("\ufeff\x1a")

    reader = csv.reader(body(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        line, too_long = header.line + reader.line_num + 1, False
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield line, Unusable("too_long" if "field limit" in str(error) else "malformed")
            continue
        if cells is None:
            return
        if too_long:
            yield line, Unusable("too_long")
        elif any(cell.strip() for cell in cells) and cells not in (header.names, ["```"]):
            yield line, _row(cells, names)
