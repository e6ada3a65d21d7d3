"""Hold conversations out for validation and test, by a hash of how each one opens."""

import numpy as np

from eagle_train.errors import InputError
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.records import Split
from eagle_train.traffic.arrays import best, copies, find, scramble, starts
from eagle_train.traffic.fold import Folded
from eagle_train.traffic.index import Hashes, Index, Mask, Numbers

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
UNUSED = -1
STOCK = 16
"""A turn that more conversations share tells nothing of any one."""
_DRAW = 3


def _openings(index: Index, folded: Folded) -> Hashes:
    """For each conversation, its history at the first turn that is not a stock opening such as "Hi"."""
    turns = np.flatnonzero((folded.thread == np.arange(len(folded.thread)))[index.entry])
    threads = np.count_nonzero(starts(index.entry[turns]))
    rare = copies(index.history[turns]) <= min(threads / 2, max(STOCK, threads / 50))
    turns = turns[rare | (index.last[index.entry[turns]] == turns)]
    turns = turns[starts(index.entry[turns])]

    conversation, opening = folded.conversation[index.entry[turns]], index.history[turns]
    openings = np.empty(len(folded.lead), np.uint64)
    openings[conversation] = opening
    # A session that starts afresh, as after compaction, has several openings: its id stands for them.
    several = conversation[openings[conversation] != opening]
    openings[several] = folded.identity[several]
    return openings


def draws(index: Index, folded: Folded) -> Hashes:
    """For each conversation. The lowest go to the test split, and the highest to validation."""
    return scramble(_openings(index, folded), _DRAW)


def _has_own_turn(index: Index, folded: Folded, openings: Hashes) -> Mask:
    """A conversation whose every turn is also under another opening would be emptied by holding it out."""
    history, conversation = index.history[folded.turns], folded.conversation[index.entry[folded.turns]]
    distinct = best(history ^ scramble(openings, 6)[conversation])
    shared = np.sort(history[distinct][copies(history[distinct]) > 1])
    return np.bincount(conversation[find(shared, history) < 0], minlength=len(openings)) > 0


def _hold(split: Numbers, name: int, order: Numbers, draw: Hashes, settings: TrafficSettings) -> None:
    """Give `name` the conversations that come first in `order`, in whole groups of one opening."""
    ordered = draw[order]
    bound = max(np.uint64(settings.held_out_share * 2**64), ordered[0])
    groups = np.flatnonzero(starts(ordered))
    # Leave an opening for each split that is still to be filled.
    spare = groups[len(groups) - name]
    count = min(np.count_nonzero(ordered <= bound), spare, settings.held_out_cap)
    whole = groups[groups <= count][-1]
    if not whole:
        split[order[: groups[1]]] = UNUSED
    split[order[: whole or count]] = name


def assign(index: Index, folded: Folded, chosen: Mask, settings: TrafficSettings) -> Numbers:
    """Each conversation's split."""
    for openings in (_openings(index, folded), index.history[index.last[folded.lead]]):
        eligible = chosen & _has_own_turn(index, folded, openings)
        if (distinct := len(np.unique(openings[eligible]))) >= len(SPLITS):
            break
    else:
        raise InputError(
            f"Training, validation and test need three distinct conversations; the traffic has {distinct}",
            "Raise --limit." if settings.limit and settings.limit < len(chosen) else "Add more traffic.",
        )
    split = np.where(chosen, TRAIN, UNUSED)
    draw = scramble(openings, _DRAW)
    # The two splits take opposite ends of the range, so that neither moves when the share changes.
    for name, end in ((TEST, draw), (VALIDATION, ~draw)):
        free = np.flatnonzero(eligible & (split == TRAIN))
        _hold(split, name, free[np.lexsort((folded.identity[free], end[free]))], end, settings)
    return split
