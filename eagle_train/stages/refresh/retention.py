"""Old traffic leaves a refreshed run, by age or under a disk cap."""

import time

import numpy as np

from eagle_train.files import remove
from eagle_train.progress import log
from eagle_train.recipe.model import RefreshSettings
from eagle_train.recipe.moments import DAY
from eagle_train.run.folder import INCUMBENT_FOLDER, StoredRun
from eagle_train.run.seen import Seen
from eagle_train.store.keys import Mask


def oldest_day(settings: RefreshSettings) -> int:
    return int(time.time() // DAY) - settings.max_age_days if settings.max_age_days else 0


def retire(pool: StoredRun, rows: Mask) -> None:
    """Erase these requests, and any samples that the index no longer names, as after a kill here."""
    if rows.any():
        pool.index = pool.index.only(~rows)
        pool.skipped = {key: why for key, why in pool.skipped.items() if pool.index.place(key) is not None}
        pool.save()
    if len(pool.store) > pool.holdings.captured.sum() or len(pool.journal) > pool.holdings.answered.sum():
        remove(pool.folder / INCUMBENT_FOLDER)
        pool.store.keep_only(pool.index.keys)
        pool.journal.keep_only(pool.index.keys)


def _whole(pool: StoredRun, rows: Mask) -> Mask:
    """Every turn of a conversation that has one of these."""
    return np.isin(pool.index.conversation, pool.index.conversation[rows])


def too_old(pool: StoredRun, settings: RefreshSettings) -> Mask:
    """A conversation is as old as its last turn. One without a date is as old as the run."""
    oldest, began = oldest_day(settings), pool.state.began // DAY
    return ~_whole(pool, pool.index.column(lambda kind: (kind.day or began) >= oldest))


def excess(pool: StoredRun, settings: RefreshSettings) -> float:
    return max(pool.store.size() - settings.max_gb * 1e9, 0) if settings.max_gb else 0


def _over_the_cap(pool: StoredRun, settings: RefreshSettings) -> Mask:
    """Only a whole shard gives its room back. Branches leave first. A refresh stores its held-out requests
    first, and they leave last."""
    index, rows = pool.index, np.zeros(len(pool.index), bool)
    if (over := excess(pool, settings)) and index.is_branch.any():
        rows[index.is_branch] = pool.store.in_oldest_shards(index.branches, over)
        return rows if rows.any() else index.is_branch
    if over:
        trained = index.count(
            lambda kind: kind.split == "train" and kind.intake, pool.holdings.captured
        ).keys() - {0}
        first = ~index.column(lambda kind: kind.split != "train" and kind.intake in trained)
        rows[first] = pool.store.in_oldest_shards(index.keys[first], over)
    return _whole(pool, rows)


def trim(pool: StoredRun, settings: RefreshSettings, seen: Seen) -> None:
    before, rows = len(pool.index.own), too_old(pool, settings)
    while rows.any() or (rows := _over_the_cap(pool, settings)).any():
        seen.add(pool.index.only(rows))
        retire(pool, rows)
        rows = np.zeros(len(pool.index), bool)
    if left := before - len(pool.index.own):
        log.info("%s old requests have left the run, and %s stay.", f"{left:,}", f"{len(pool.index.own):,}")
