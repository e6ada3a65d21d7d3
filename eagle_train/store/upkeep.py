"""Keep a store's shards and its records in step: after a kill, after damage, and when samples are removed."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.store.damage import Damaged
from eagle_train.store.keys import Keys, Mask, as_keys
from eagle_train.store.raw import keep_only
from eagle_train.store.shards import SUFFIX
from eagle_train.store.states import AUX, States, as_notes
from eagle_train.store.table import LIVE, LOST, PREFIX, SAMPLE, UNERASED, UNKNOWN_SHARD, Record

MOST_STRAYS = 2
"""Records are synced with each shard, so a power cut leaves no more shards than this without them."""
SECONDS_AT_A_START: float = 1
"""For checking the newest shards, which a power cut may have left half written."""
SECONDS_AFTER_DAMAGE: float = 60
"""For checking the shards near a damaged one. Each that is found only by training stops it once more."""


@dataclass(frozen=True)
class Upkeep(States):
    def shard_ends(self) -> np.ndarray:
        """By number. A damaged shard counts until its states are captured again, which keeps their room."""
        shard, end = self.tree.table.columns("shard", "end")
        ends = np.zeros(shard.max(initial=0) + 1, np.int64)
        np.maximum.at(ends, shard.clip(0), end)
        return ends

    def tidy(self) -> None:
        """Erase the states that a stopped process wrote and never recorded."""
        shards, ends = self.shards, self.shard_ends()
        shards.close()
        shards.last = len(ends) - 1
        if len(strays := shards.on_disk(len(ends))) > MOST_STRAYS:
            raise InputError(
                f"{shards.folder} has {len(strays):,} shards that its files `records` and `tokens` do not list",
                "Restore those two. Or delete that folder, and the states are captured again.",
            )
        for number in strays:
            shards.home(number).unlink()
        if shards.last:
            keep_only(shards.home(shards.last), [(0, ends.item(-1))])

    def _holders(self, numbers: Iterable[int]) -> Iterator[tuple[int, Iterator[Record]]]:
        """For each shard, the records whose states it holds, newest first."""
        shard, flags = self.tree.table.columns("shard", "flags")
        shard[(flags & LIVE == 0) | (flags & LOST > 0)] = 0
        order = shard.argsort(kind="stable")
        shard = shard[order]
        for number in map(int, numbers):
            first, last = shard.searchsorted(np.array([number, number + 1], shard.dtype))
            yield number, map(self.tree.table.__getitem__, map(int, order[first:last][::-1]))

    def _is_damaged(self, records: Iterable[Record], deadline: float) -> bool:
        for record in records:
            for extent in self.extents(record).values():
                for rows in extent.blocks():
                    if time.monotonic() > deadline:
                        return False
                    try:
                        self.shards.read(record.shard, extent, rows)
                    except Damaged:
                        return True
        return False

    def drop_damaged_shards(self) -> None:
        """Check those that a reader noted, and for a while the others. A damaged one's records are `LOST`."""
        damage, table = self.tree.damage, self.tree.table
        noted = [int(Path(name).stem) for name in damage.names() if name.endswith(SUFFIX)]
        others = np.setdiff1d(np.arange(1, self.shards.last + 1), noted)
        others = others[np.abs(others - (noted[0] if noted else self.shards.last)).argsort()]
        deadline, damaged = time.monotonic() + (SECONDS_AFTER_DAMAGE if noted else SECONDS_AT_A_START), []
        for number, records in self._holders([*noted, *others]):
            if number not in noted and time.monotonic() > deadline:
                break
            if self._is_damaged(records, np.inf if number in noted else deadline):
                damaged.append(number)
        for number, records in self._holders(damaged) if damaged else ():
            log.warning(
                "%s is damaged. It is removed, and its states are captured again.", self.shards.home(number)
            )
            for record in records:
                self.tree.replace(record._replace(flags=record.flags | LOST | UNERASED))
        table.file.sync()
        self.erase()
        for name in damage.names():
            damage.clear(name)

    def lost(self) -> Keys:
        """The samples whose capture brings all lost states back: for a prefix, one that has the whole of it."""
        if not (lost := self.tree.table.having(LOST)).any():
            return as_keys(())
        keys, parent, shared, flags = self.tree.table.columns("key", "parent", "shared", "flags")
        for place in np.flatnonzero(lost & (flags & PREFIX > 0)):
            while flags[place] & PREFIX:
                if not len(children := np.flatnonzero((parent == place) & (flags & LIVE > 0))):
                    break
                place = children[shared[children].argmax()]
            lost[place] = True
        return keys[lost & (flags & SAMPLE > 0)]

    def _shortened(self, record: Record, rows: int) -> tuple[Record, bytes]:
        try:
            aux = {
                name: self.shards.shortened(record.shard, extent, rows)
                for name, extent in self.extents(record).items()
                if name in AUX
            }
        except Damaged:
            return record._replace(flags=record.flags | LOST), b""
        return record._replace(end=max(extent.end for extent in aux.values())), as_notes(aux)

    def remove(self, doomed: Mask) -> None:
        self.tree.remove(doomed, self._shortened)
        self.erase(everywhere=True)

    def erase(self, *, everywhere: bool = False) -> None:
        """Erase what no record needs from the shards of `UNERASED` records. An unsound record's may be any."""
        shard, flags = self.tree.table.columns("shard", "flags")
        marked = (flags & UNERASED > 0) & (everywhere | (shard != UNKNOWN_SHARD))
        if not marked.any():
            return
        self.shards.close()
        numbers = self.shards.on_disk() if UNKNOWN_SHARD in shard[marked] else np.unique(shard[marked])
        for number, records in self._holders(numbers):
            extents = (extent for record in records for extent in self.extents(record).values())
            keep_only(self.shards.home(number), [(extent.offset, extent.end) for extent in extents])
        for record in self.tree.each(marked):
            live = record._replace(flags=record.flags & ~UNERASED)
            self.tree.replace(live if record.flags & LIVE else Record(place=record.place))
        self.tree.sync()
