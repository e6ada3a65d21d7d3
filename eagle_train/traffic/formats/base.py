"""What a format's reader is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.skips import ROW_FAULTS, Unusable, reason_for
from eagle_train.traffic.spool import Shelf


class Sink(Protocol):
    def add(self, entry: Entry, place: Place, format_name: str) -> None: ...

    def skip(self, reason: str, place: Place) -> None: ...

    def take(self, value: Any, place: Place) -> None:
        """Read a row or a line that another wraps."""

    def shelf(self) -> Shelf:
        """A new one, which lasts until all the files are read."""


class Reader:
    """Rows arrive with their top-level field names in lower snake case. One reader sees all the files."""

    name = ""
    signatures: tuple[set[str], ...] = ()
    """A row is in this format if it has all the fields of any of these."""
    reads_lines = False

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def claims(self, fields: frozenset[str]) -> bool:
        return any(signature <= fields for signature in self.signatures)

    def wants(self, row: Row) -> bool:
        """Whether a row is in this format by its values, or by the rows before it. This goes before any claim."""
        return False

    def read(self, row: Row, place: Place) -> None:
        raise Unusable("unknown_format")

    def read_line(self, line: str, place: Place) -> bool:
        """Read a line of plain text, and say whether it was this format's."""
        return False

    def end_file(self) -> None:
        """Emit what was held back for the rest of the file."""

    def end(self) -> None:
        """Emit what was held back for the other files."""

    def emit(self, entry: Entry, place: Place, format_name: str = "") -> None:
        self.sink.add(entry, place, format_name or self.name)

    @contextmanager
    def blaming(self, place: Place) -> Iterator[None]:
        """Count a fault within against the row at `place`, and carry on."""
        try:
            yield
        except ROW_FAULTS as fault:
            self.sink.skip(reason_for(fault), place)
