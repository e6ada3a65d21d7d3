"""Temporary storage for traffic. The files have no name, so no other user sees them and none outlives us."""

import marshal
import os
import pickle
import sqlite3
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from eagle_train.traffic.entry import Entry

_fields = attrgetter(*Entry.__slots__)


class Spool:
    """Entries by number."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        self._offsets = array("q", [0])

    def append(self, entry: Entry) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(marshal.dumps(_fields(entry))))

    def seal(self) -> None:
        self._file.flush()

    def __getitem__(self, number: int) -> Entry:
        start = self._offsets[number]
        return Entry(*marshal.loads(os.pread(self._file.fileno(), self._offsets[number + 1] - start, start)))

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported already.
            self._file.close()


class Shelf:
    """Rows that wait for a partner which may come much later, or in another file. A key may repeat."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript("CREATE TABLE shelf (key, value); CREATE INDEX by_key ON shelf (key)")

    def __bool__(self) -> bool:
        return self._database.execute("SELECT 1 FROM shelf LIMIT 1").fetchone() is not None

    def put(self, key: str, value: Any) -> None:
        self._database.execute("INSERT INTO shelf VALUES (?, ?)", (key, pickle.dumps(value)))

    def get(self, key: str, most: int = -1) -> list[Any]:
        found = self._database.execute("SELECT value FROM shelf WHERE key = ? LIMIT ?", (key, most))
        return [pickle.loads(value) for (value,) in found]

    def pop(self, key: str) -> list[Any]:
        values = self.get(key)
        self._database.execute("DELETE FROM shelf WHERE key = ?", (key,))
        return values

    def groups(self, *, take: bool = False) -> Iterator[tuple[str, list[Any]]]:
        """Each key with its values, in the order in which they first came. `take` leaves the shelf empty."""
        for (key,) in self._database.execute("SELECT key FROM shelf GROUP BY key ORDER BY MIN(rowid)"):
            yield key, self.get(key)
        if take:
            self._database.execute("DELETE FROM shelf")

    def close(self) -> None:
        self._database.close()
