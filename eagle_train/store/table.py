"""A file with a record of 64 bytes for each sample. It stays on disk: only a way to find a key is held."""

import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle_train.store.keys import KEY, Finder, Mask, short, shorts
from eagle_train.store.raw import RawFile

SAMPLE, PREFIX, LOST, UNERASED, CUT, UNCONSTRAINED = (1 << bit for bit in range(6))
"""A record's flags. A `PREFIX` is what others need of a removed sample, and a record with neither of the first
two is void. `LOST` states are to be captured again. An `UNERASED` record's shard holds bytes that must go."""
LIVE = SAMPLE | PREFIX
NO_KEY = bytes(16)
UNKNOWN_SHARD = -1
RECORDS_AT_ONCE = 1 << 16


class Record(NamedTuple):
    key: bytes = NO_KEY
    offset: int = 0
    """Of its `size` bytes in the file of tokens."""
    end: int = 0
    """Of its states in their `shard`."""
    parent: int = -1
    """The place of the record that has the last of the first `shared` tokens. It is an earlier one."""
    shared: int = 0
    length: int = 0
    prompt_length: int = 0
    branch: int = 0
    """The token at `shared`."""
    shard: int = 0
    size: int = 0
    flags: int = 0
    place: int = -1
    """Its number in the file, where a check takes this field's bytes."""


_PACKED = struct.Struct("<16s2q7i2H")
_LAYOUT = np.dtype(list(zip(Record._fields, [KEY, *["<i8"] * 2, *["<i4"] * 7, *["<u2"] * 2], strict=True)))
_WEIGHTS = (np.arange(31, -1, -1, dtype=np.uint16) * 20026 + 1).astype(np.uint16)
_SUM = 0xEA61
"""Of a record's 16-bit words, times those odd weights. Any change of one word shows, and so do zeros."""


class Table:
    def __init__(self, path: Path | None, token_bytes: int) -> None:
        """A record is unsound if it fails its check, lies past `token_bytes`, or has an unsound ancestor."""
        self.file = RawFile(path)
        self.places = self.file.size() // _PACKED.size
        self.changes = 0
        sound, parent = np.empty(self.places, bool), np.empty(self.places, np.int32)
        flags = np.empty(self.places, np.uint8)
        for rows, part in self._parts():
            sound[rows] = part.view("<u2").reshape(len(part), -1) @ _WEIGHTS == _SUM
            sound[rows] &= part["offset"] + part["size"] <= token_bytes
            parent[rows], flags[rows] = part["parent"], part["flags"]
        heirs = np.flatnonzero(sound & (flags & LIVE > 0) & (parent >= 0))
        sound[heirs[parent[heirs] >= heirs]] = False
        heirs = heirs[sound[heirs]]
        while (orphaned := ~sound[parent[heirs]] | (flags[parent[heirs]] & LIVE == 0)).any():
            sound[heirs[orphaned]] = False
            heirs = heirs[~orphaned]
        self.unsound = np.flatnonzero(~sound)
        self.samples = int(np.count_nonzero(flags[sound] & SAMPLE))

    def size(self) -> int:
        return self.places * _PACKED.size

    def _parts(self) -> Iterator[tuple[slice, NDArray[np.void]]]:
        for first in range(0, self.places, RECORDS_AT_ONCE):
            count = min(RECORDS_AT_ONCE, self.places - first)
            data = self.file.read(first * _PACKED.size, count * _PACKED.size)
            yield slice(first, first + count), np.frombuffer(data, _LAYOUT)

    def columns(self, *names: str) -> list[NDArray[Any]]:
        """Unsound records are all zeros here."""
        columns = [np.empty(self.places, _LAYOUT[name]) for name in names]
        for rows, part in self._parts():
            for name, column in zip(names, columns, strict=True):
                column[rows] = part[name]
        for column in columns:
            column[self.unsound] = np.zeros((), column.dtype)
        return columns

    def having(self, flags: int) -> Mask:
        return self.columns("flags")[0] & flags > 0

    def __getitem__(self, place: int) -> Record:
        fields = _PACKED.unpack(self.file.read(place * _PACKED.size, _PACKED.size))
        return Record._make((*fields[:-1], place))

    @cached_property
    def _by_key(self) -> Finder:
        places = np.flatnonzero(self.having(SAMPLE))
        return Finder(shorts(self.columns("key")[0])[places], places)

    def find(self, key: str) -> Record | None:
        wanted = bytes.fromhex(key)
        records = map(self.__getitem__, self._by_key[short(wanted)])
        return next((record for record in records if record.key == wanted and record.flags & SAMPLE), None)

    def _write(self, record: Record) -> None:
        words = np.frombuffer(_PACKED.pack(*record[:-1], 0), "<u2")
        check = (_SUM - int(words @ _WEIGHTS)) % (1 << 16)
        self.file.write(record.place * _PACKED.size, _PACKED.pack(*record[:-1], check))
        self.changes += 1

    def append(self, record: Record) -> Record:
        record, by_key = record._replace(place=self.places), self._by_key
        self._write(record)
        self.places += 1
        if record.flags & SAMPLE:
            self.samples += 1
            by_key.add(short(record.key), record.place)
        return record

    def replace(self, record: Record) -> None:
        """Only a sample has a key, and a record that has lost its key never gets another."""
        before = self[record.place]
        self._write(record)
        self.samples += (record.flags & SAMPLE) - (before.flags & SAMPLE)

    def void_the_unsound(self) -> None:
        """Before anything is added, or a record that lay past the end would point at another's tokens."""
        for place in map(int, self.unsound[::-1]):
            self._write(Record(shard=UNKNOWN_SHARD, flags=UNERASED, place=place))
        self.unsound = self.unsound[:0]
        self.file.sync()
