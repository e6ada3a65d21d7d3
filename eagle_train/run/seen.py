"""What a run has met: its own requests, and in `seen.npz` a few numbers for each that left it or was passed over."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from eagle_train.files import atomic, check_version
from eagle_train.run.folder import StoredRun
from eagle_train.run.index import Index, reading
from eagle_train.run.ledger import Ledger
from eagle_train.store.keys import Mask, shorts
from eagle_train.traffic.arrays import find
from eagle_train.traffic.index import Hashes, Numbers
from eagle_train.traffic.split import SPLITS, TRAIN, UNUSED
from eagle_train.traffic.unseen import FORGOTTEN, Unseen

SEEN_VERSION = 1
ROW = np.dtype(
    [("key", "<u8"), ("name", "<u8"), ("id", "<u8"), ("intake", "<i4"), ("split", "i1"), ("passed", "?")]
)
"""`key` is the first half of the request's. `name` hashes its conversation's name, and `id` the log's own id in that."""
OPENING = np.dtype([("draw", "<u8"), ("split", "i1")])
"""Of each conversation that a refresh has chosen."""
Rows = NDArray[Any]


def _hashed(names: Iterable[str]) -> Hashes:
    return np.fromiter((xxh3_64_intdigest(name.encode(errors="replace")) for name in names), np.uint64)


def _rows_of(index: Index) -> Rows:
    rows, names = np.zeros(len(index), ROW), index.names()
    rows["key"], rows["name"] = shorts(index.keys), _hashed(names)[index.conversation]
    rows["id"] = _hashed(name.partition("~")[0] for name in names)[index.conversation]
    rows["intake"] = index.column(lambda kind: kind.intake, np.int32)
    rows["split"] = index.column(lambda kind: SPLITS.index(kind.split), np.int8)
    return rows


def _are_of(rows: Rows, conversations: Hashes) -> Mask:
    return np.isin(rows["name"], conversations) | np.isin(rows["id"], conversations)


def _largest(among: Hashes, values: NDArray[Any], wanted: Hashes) -> Numbers:
    """For each wanted hash, the largest of its values, or -1."""
    order = np.lexsort((-values, among))
    return np.append(values[order], -1).astype(np.intp)[find(among[order], wanted)]


class Seen:
    def __init__(self, run: StoredRun, *, with_passed: bool = True) -> None:
        """Without `with_passed`, what was passed over may be taken after all."""
        self._run, self._path, self._with_passed = run, run.folder / "seen.npz", with_passed
        self._gone: Rows = np.zeros(0, ROW)
        self._openings: Rows = np.zeros(0, OPENING)
        if self._path.exists():
            with reading(self._path), np.load(self._path) as arrays:
                check_version(self._path, arrays["version"].item(), SEEN_VERSION)
                self._gone, self._openings = arrays["requests"], arrays["openings"]

    def _all(self) -> Rows:
        return np.concatenate([self._gone, _rows_of(self._run.index)])

    def of_requests(self, keys: Hashes) -> tuple[Mask, Numbers]:
        rows = self._all()
        # Those of a refresh that was stopped are chosen again, so that it goes on as it began.
        is_closed = rows["intake"] <= Ledger.of(self._run.folder).intakes
        taken = rows["key"][is_closed & (~rows["passed"] | self._with_passed)]
        forgotten = find(np.sort(shorts(self._run.forgotten_keys)), keys) >= 0
        split = np.where(forgotten, FORGOTTEN, _largest(rows["key"], rows["split"], keys))
        return forgotten | (find(np.sort(taken), keys) >= 0), split

    def of_sessions(self, names: Sequence[str]) -> Numbers:
        rows, forgotten = self._all(), self._run.forgotten
        split = _largest(rows["name"], rows["split"], _hashed(names))
        return np.where([name in forgotten for name in names], FORGOTTEN, split)

    def of_openings(self, draws: Hashes) -> Numbers:
        return _largest(self._openings["draw"], self._openings["split"], draws)

    def named(self, ids: Collection[str]) -> tuple[set[str], list[int]]:
        """Those of the conversations that the run has ever had, and the intakes in which any was for training."""
        rows, hashes = self._all(), _hashed(ids)
        rows = rows[_are_of(rows, hashes)]
        found = np.isin(hashes, np.concatenate([rows["name"], rows["id"]]))
        trained = rows["intake"][(rows["split"] == TRAIN) & ~rows["passed"]]
        return {name for name, known in zip(ids, found, strict=True) if known}, trained.tolist()

    def forget(self, ids: Collection[str]) -> None:
        """So that what goes on from those that have left stays out too."""
        rows = _are_of(self._gone, _hashed(ids))
        self._gone["split"][rows], self._gone["passed"][rows] = FORGOTTEN, False
        self._write(self._gone)

    def pin(self, chosen: Unseen) -> None:
        rows = np.zeros(len(chosen.openings), OPENING)
        rows["draw"], rows["split"] = chosen.openings, chosen.splits
        self._openings = np.concatenate(
            [self._openings, rows[self.of_openings(rows["draw"]) < rows["split"]]]
        )
        self._write(self._gone)

    def _write(self, *parts: Rows) -> None:
        self._gone = np.concatenate(parts)
        with atomic(self._path) as partial, partial.open("wb") as stream:
            np.savez(stream, version=SEEN_VERSION, requests=self._gone, openings=self._openings)

    def add(self, leaving: Index, *, passed: bool = False) -> None:
        rows = _rows_of(leaving)
        rows["passed"] = passed
        self._write(self._gone, rows)

    def pass_over(self, logged: Hashes) -> None:
        """Those of the logs' keys that the run has not taken. Any that have left the logs need no remembering."""
        kept = self._gone[self._gone["split"] != UNUSED]
        known = np.sort(np.concatenate([kept["key"], shorts(self._run.index.keys)]))
        rows = np.zeros(np.count_nonzero(other := find(known, logged) < 0), ROW)
        rows["key"], rows["split"], rows["passed"] = logged[other], UNUSED, True
        self._write(kept, rows)
