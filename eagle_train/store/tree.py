"""Samples' tokens as a tree. Each branches off its parent at the first token that the two do not share.

The last token of a sample is never fed to the target, so it has no states, and is never shared.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.records import common_prefix
from eagle_train.store.damage import Damaged, DamageNotes
from eagle_train.store.keys import Finder, Mask
from eagle_train.store.raw import RawFile
from eagle_train.store.table import LIVE, LOST, NO_KEY, PREFIX, SAMPLE, UNERASED, Record, Table

Tokens = NDArray[np.int32]
Shorten = Callable[[Record, int], tuple[Record, bytes]]
RECORDS, TOKENS = "records", "tokens"
RECENT = 4
"""A conversation's turns arrive together, so the way down the tree is nearly always one of the last few."""
UNREADABLE = zstandard.ZstdError, ValueError, MemoryError
"""The last is of a frame whose header claims a huge size."""
CACHED, LONGEST_CACHED = 512, 1 << 14


def _fork(parent: Any, shared: Any, token: Any) -> Any:
    """A number for a place where the tree may branch. It takes ints, or arrays of uint64."""
    mixed = parent * 0x9E3779B97F4A7C15 + shared * 0xC2B2AE3D27D4EB4F + token * 0x165667B19E3779F9
    return mixed & 0xFFFFFFFFFFFFFFFF


def _frame(file: RawFile, record: Record, second: bool) -> bytes:
    """A record's bytes are a length, then two zstd frames with checksums: its own tokens, and its notes."""
    data = file.read(record.offset, record.size)
    middle = 4 + int.from_bytes(data[:4], "little")
    return zstandard.decompress(data[middle:] if second else data[4:middle])


def _own(file: RawFile, record: Record) -> Tokens:
    planes = np.frombuffer(_frame(file, record, False), np.uint8).reshape(4, record.length - record.shared)
    return planes.T.copy().view("<i4")[:, 0]


class TokenTree:
    """Beside its tokens, each sample has `notes`, which mean nothing to the tree."""

    def __init__(self, folder: Path, *, nameless: bool = False, window: int = 1 << 31) -> None:
        """A `nameless` tree stands for a folder of an older format, and writes nothing there. Only samples of
        one `window` of so many share tokens."""
        self.folder, self.nameless, self._window = folder, nameless, window
        for one, other in () if nameless else permutations([folder / RECORDS, folder / TOKENS]):
            if one.exists() and one.stat().st_size and not other.exists():
                fix = f"Restore it. Or delete {folder}, and what it held is made again."
                raise InputError(f"{other} is missing", fix)
        self.damage = DamageNotes(None if nameless else folder)
        self._file = RawFile(None if nameless else folder / TOKENS)
        self.table = Table(None if nameless else folder / RECORDS, self._file.size())
        self._cached = lru_cache(CACHED)(partial(_own, self._file))
        self._packer = zstandard.ZstdCompressor(1, write_checksum=True)
        self._recent: deque[tuple[Tokens, list[Record]]] = deque(maxlen=RECENT)

    def size(self) -> int:
        return self._file.size() + self.table.size()

    def own(self, record: Record) -> Tokens:
        """From `record.shared` on."""
        try:
            small = record.length - record.shared <= LONGEST_CACHED
            return self._cached(record) if small else _own(self._file, record)
        except UNREADABLE:
            raise self.damage.error(self.folder / TOKENS) from None

    def notes(self, record: Record) -> bytes:
        try:
            return _frame(self._file, record, True)
        except UNREADABLE:
            raise self.damage.error(self.folder / TOKENS) from None

    def lineage(self, record: Record, start: int = 0) -> list[tuple[Record, int]]:
        """The records that hold a sample's tokens from `start` on, and how many each gives, in order."""
        owners = [(record, record.length - record.shared)]
        while (stop := record.shared) > start:
            record = self.table[record.parent]
            owners.append((record, stop - record.shared))
        return owners[::-1]

    def joined(self, owners: list[tuple[Record, int]]) -> Tokens:
        return np.concatenate([self.own(owner)[:count] for owner, count in owners])

    def tokens(self, record: Record, start: int = 0) -> Tokens:
        owners = self.lineage(record, start)
        return self.joined(owners)[start - owners[0][0].shared :]

    @cached_property
    def _forks(self) -> Finder:
        *fork, length, flags = self.table.columns("parent", "shared", "branch", "length", "flags")
        places = np.flatnonzero((flags & LIVE > 0) & (fork[1] < length - 1))
        return Finder(_fork(*(column[places].astype(np.uint64) for column in fork)), places)

    def _child(self, *fork: int) -> Record | None:
        first = self.table.places - self.table.places % self._window
        for record in (self.table[place] for place in self._forks[_fork(*fork)] if place >= first):
            if (record.parent, record.shared, record.branch) == fork and record.shared < record.length - 1:
                return record
        return None

    def locate(self, tokens: Tokens) -> tuple[list[Record], int]:
        """The way to the record that shares the most leading tokens, and how many."""
        fed, shared = tokens[:-1], 0
        if not len(fed) or not self.table.places % self._window:
            self._recent.clear()
            return [], 0
        ways = ((common_prefix(fed, seen), way) for seen, way in self._recent)
        common, way = max(ways, key=lambda each: each[0], default=(0, []))
        way = way[: bisect_left(way, common, key=lambda record: record.shared)]
        # The last record on that way may have more of these tokens than the recent sample had.
        record = way.pop() if way else self._child(-1, 0, fed.item(0))
        while record:
            way.append(record)
            shared = record.shared + common_prefix(fed[record.shared :], self.own(record)[:-1])
            record = self._child(record.place, shared, fed.item(shared)) if shared < len(fed) else None
        return way, shared

    def _stored(self, record: Record, own: Tokens, notes: bytes) -> Record:
        # The ids' bytes go in four planes, the highest of which pack to nearly nothing.
        first = self._packer.compress(own.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes())
        data, offset = (
            len(first).to_bytes(4, "little") + first + self._packer.compress(notes),
            self._file.size(),
        )
        self._file.write(offset, data)
        return record._replace(
            offset=offset, size=len(data), length=record.shared + len(own), branch=own.item(0)
        )

    def add(self, record: Record, tokens: Tokens, way: list[Record], notes: bytes) -> Record:
        """`record` has the key, the flags and `shared`. `way` ends with its parent."""
        self._drop_the_unsound()
        if not self.table.places:
            self.table.file.write(0, b"")  # Neither file may have bytes while the other is missing.
        forks, record = self._forks, record._replace(parent=way[-1].place if way else -1)
        record = self.table.append(self._stored(record, tokens[record.shared :], notes))
        if record.shared < record.length - 1:
            forks.add(_fork(record.parent, record.shared, record.branch), record.place)
            self._recent.append((tokens[:-1], [*way, record]))
        return record

    def replace(self, record: Record, own: Tokens | None = None, notes: bytes = b"") -> None:
        self._drop_the_unsound()
        if own is not None:
            record = self._stored(record, own, notes)
            self._file.sync()  # Others depend on this record, so it must never point at nothing.
        self.table.replace(record)
        self._recent.clear()

    def sync(self) -> None:
        self._file.sync()
        self.table.file.sync()

    def copy_to(self, folder: Path) -> None:
        self._file.copy_to(folder / TOKENS, [(0, self._file.size())])
        self.table.file.copy_to(folder / RECORDS, [(0, self.table.size())])

    def _drop_the_unsound(self) -> None:
        if count := len(self.table.unsound):
            log.warning(
                "%d samples in %s are incomplete, and are made again if they are needed.", count, self.folder
            )
            self.table.void_the_unsound()

    def mend(self, spare: Callable[[Record], Tokens | None] | None = None) -> None:
        """Void what a power cut left half written. Where a reader met damage, read all, and void what fails.

        With `spare`, which may know a sample's tokens, a record whose own are known stays, as `LOST`.
        """
        self._drop_the_unsound()
        if TOKENS not in self.damage.names():
            return
        self._cached.cache_clear()
        failed, lost = set[int](), 0
        for record in self.each(self.table.having(LIVE)):
            own = notes = None
            with suppress(Damaged):
                own = self.own(record)
                notes = self.notes(record)
            if spare and own is None and (tokens := spare(record)) is not None:
                own = tokens[record.shared :]
            if record.parent in failed or own is None or (notes is None and not spare):
                failed.add(record.place)
            elif notes is None:
                self.replace(record._replace(flags=record.flags | LOST | UNERASED), own)
                lost += 1
        for place in sorted(failed, reverse=True):
            self._void(self.table[place])
        self.sync()
        self.damage.clear(TOKENS)
        if failed or lost:
            log.warning("%s is damaged. %d samples are made again.", self.folder / TOKENS, len(failed) + lost)

    def each(self, chosen: Mask) -> Iterator[Record]:
        return map(self.table.__getitem__, map(int, np.flatnonzero(chosen)))

    def _void(self, record: Record) -> None:
        self.replace(Record(shard=record.shard, end=record.end, flags=UNERASED, place=record.place))

    def remove(self, doomed: Mask, shorten: Shorten = lambda record, _: (record, b"")) -> None:
        """Erase samples' tokens, but for the prefixes that others share, which stay where they are.

        `shorten` gives the record and the notes of one that keeps only so many tokens of its own.
        """
        parent, shared, flags = self.table.columns("parent", "shared", "flags")
        kept = (flags & SAMPLE > 0) & ~doomed
        needed, heirs = np.zeros(len(kept), np.int32), kept & (parent >= 0)
        np.maximum.at(needed, parent[heirs], shared[heirs])
        # Children first, so that the tree is whole at every moment.
        for place in map(int, np.flatnonzero((flags & LIVE > 0) & ~kept)[::-1]):
            record, need = self.table[place], needed.item(place)
            if need and record.parent >= 0:
                needed[record.parent] = max(needed[record.parent], record.shared)
            if not need:
                self._void(record)
            elif record.flags & SAMPLE or need < record.length - 1:
                own = np.append(self.own(record)[: need - record.shared], 0)
                record, notes = shorten(record, need - record.shared)
                now = record.flags & LOST | PREFIX | UNERASED
                self.replace(record._replace(key=NO_KEY, prompt_length=0, flags=now), own, notes)
        self.sync()
        offset, size = self.table.columns("offset", "size")
        order = offset.argsort()
        order = order[size[order] > 0]
        starts, stops = np.append(0, (offset + size)[order]), np.append(offset[order], self._file.size())
        self._file.blank(zip(starts[starts < stops].tolist(), stops[starts < stops].tolist(), strict=True))
