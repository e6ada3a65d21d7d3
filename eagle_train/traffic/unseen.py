"""Choose and split the part of some traffic that a run has not seen."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic.arrays import copies
from eagle_train.traffic.fold import Folded
from eagle_train.traffic.index import Hashes, Index, Mask, Numbers
from eagle_train.traffic.select import Selection, sample, turns_to_answer
from eagle_train.traffic.split import STOCK, TEST, TRAIN, UNUSED, VALIDATION

FORGOTTEN = TEST + 1
FEWEST_HELD_OUT, MOST_HELD_OUT = 32, 0.2
"""Little traffic gives each held-out split this many conversations, or this share, so that a gain can show."""


class Unseen(NamedTuple):
    logged: Hashes
    """The first eight bytes of every request's key, chosen or not."""
    openings: Hashes
    splits: Numbers
    """Of the chosen conversations."""


class Memory(Protocol):
    """Splits are positions in `SPLITS`, or `FORGOTTEN`, or `UNUSED` for what has none."""

    def of_requests(self, keys: Hashes) -> tuple[Mask, Numbers]:
        """Which are not to be taken again, and their splits. A key is given by its first eight bytes."""

    def of_sessions(self, names: Sequence[str]) -> Numbers: ...

    def of_openings(self, draws: Hashes) -> Numbers:
        """Unlike a key, an opening stays the same when a conversation goes on with other settings."""


def _hold(
    split: Numbers, name: int, free: Mask, draw: Hashes, fewest: int, settings: TrafficSettings
) -> None:
    """Those within the share and past the cap go unused: a run may have held them out under other keys."""
    order = np.flatnonzero(free & (split == TRAIN))
    order = order[draw[order].argsort(kind="stable")]
    held, bound = int(np.count_nonzero(split == name)), np.uint64(settings.held_out_share * 2**64)
    if lacking := min(max(fewest - held, 0), len(order)):
        bound = max(bound, draw[order[lacking - 1]])
    order = order[draw[order] <= bound]
    split[order] = UNUSED
    split[order[: max(settings.held_out_cap - held, 0)]] = name


def select_unseen(
    index: Index,
    folded: Folded,
    settings: TrafficSettings,
    seen: Mask,
    known: Numbers,
    pinned: Numbers,
    draw: Hashes,
) -> Selection:
    """`seen` and `known`, a split, are of each of `folded.turns`. `pinned` and `draw` are of each conversation.

    A conversation that goes on keeps its split. Where its turns disagree, being held out wins.
    """
    conversation, pinned = folded.conversation[index.entry[folded.turns]], pinned.copy()
    own = copies(index.request[folded.turns]) <= STOCK
    np.maximum.at(pinned, conversation[own], known[own])
    has_news = np.bincount(conversation[~seen], minlength=len(pinned)) > 0
    chosen = sample(index, folded, settings.limit, has_news & (pinned != FORGOTTEN))
    split = np.where(chosen, pinned.clip(TRAIN), UNUSED)
    fewest = min(FEWEST_HELD_OUT, int(MOST_HELD_OUT * np.count_nonzero(chosen)))
    for name, end in ((TEST, draw), (VALIDATION, ~draw)):
        _hold(split, name, pinned == UNUSED, end, fewest, settings)
    wanted = np.zeros(len(index.entry), bool)
    wanted[folded.turns[~seen & (split[conversation] != UNUSED)]] = True
    # The earlier conversations count too, so that nothing new is held out that a head was trained on.
    turns = turns_to_answer(
        index, folded, np.where(chosen | (pinned != TRAIN), split, TRAIN), settings, wanted
    )
    split[np.bincount(folded.conversation[index.entry[turns]], minlength=len(split)) == 0] = UNUSED
    return Selection(split, turns)
