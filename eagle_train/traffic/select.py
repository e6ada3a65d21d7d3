"""Choose the conversations and the turns to use, and put them in order."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from eagle_train.progress import log
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic.arrays import best, find, rank, scramble
from eagle_train.traffic.entry import File
from eagle_train.traffic.fold import Folded
from eagle_train.traffic.index import Index, Mask, Numbers
from eagle_train.traffic.split import TRAIN, UNUSED, assign


@dataclass(frozen=True)
class Selection:
    split: Numbers
    """For each conversation, a position in `SPLITS`, or `UNUSED`."""
    turns: Numbers
    """The turns to answer, in order."""


def _matches(pattern: str, file: File) -> bool:
    names = file.source, file.name, PurePath(file.source).name, PurePath(file.name).name
    return PurePath(pattern) == PurePath(file.source) or any(
        name == pattern or fnmatchcase(name, pattern) for name in names
    )


def file_weights(files: list[File], weights: dict[str, float]) -> NDArray[np.float64]:
    """The first pattern that matches a file decides."""
    for pattern in weights:
        if not any(_matches(pattern, file) for file in files):
            log.warning("traffic.weights names %s, which matches none of the traffic.", pattern)
    return np.array(
        [
            next((weight for pattern, weight in weights.items() if _matches(pattern, file)), 1.0)
            for file in files
        ]
    )


def sample(index: Index, folded: Folded, limit: int | None, among: Mask) -> Mask:
    """A random sample in which each source has its share. A larger limit extends a smaller one."""
    chosen, places = among.copy(), np.flatnonzero(among)
    if limit is not None and limit < len(places):
        sources = np.unique([file.source for file in index.files], return_inverse=True)[1]
        source = sources[index.entries["file"][folded.lead[places]]]
        draw = scramble(folded.identity[places], 4)
        position = (rank(source, draw) + 0.5) / np.bincount(source)[source]
        chosen[places[np.lexsort((draw, position))[limit:]]] = False
    return chosen


def _unshared(index: Index, folded: Folded, split: Numbers) -> Numbers:
    """The turns of the chosen conversations, less held-out ones whose history an earlier split has."""
    turn_split = split[folded.conversation[index.entry[folded.turns]]]
    kept = turn_split != UNUSED
    for name in range(TRAIN + 1, split.max() + 1):
        before = np.sort(index.history[folded.turns[kept & (turn_split < name)]])
        held = np.flatnonzero(turn_split == name)
        kept[held] = find(before, index.history[folded.turns[held]]) < 0
    return folded.turns[kept]


def _in_order(index: Index, folded: Folded, turns: Numbers) -> Numbers:
    """By conversation, then by fresh start (as after compaction) in order of appearance, then by length."""
    entry = index.entry[turns]
    conversation = folded.conversation[entry]
    opening = index.history[index.last[entry] + 1 - index.entries["turns"][entry].astype(np.intp)]
    starts = opening ^ scramble(conversation.astype(np.uint64), 7)
    _, first, start = np.unique(starts, return_index=True, return_inverse=True)
    return turns[np.lexsort((index.end[turns], first[start], conversation))]


def turns_to_answer(
    index: Index, folded: Folded, split: Numbers, settings: TrafficSettings, wanted: Mask
) -> Numbers:
    turns = _unshared(index, folded, split)
    if not len(turns := turns[wanted[turns]]):
        return turns
    entry = index.entry[turns]
    turns = turns[
        best(index.request[turns], index.last[entry] != turns, folded.identity[folded.conversation[entry]])
    ]
    if settings.max_turns:
        conversation = folded.conversation[index.entry[turns]]
        turns = turns[rank(conversation, scramble(index.request[turns], 5)) < settings.max_turns]
    return _in_order(index, folded, np.sort(turns))


def select(index: Index, folded: Folded, settings: TrafficSettings, *, hold_out: bool) -> Selection:
    in_period = np.bincount(folded.conversation[index.entry[folded.turns]], minlength=len(folded.lead)) > 0
    chosen = sample(index, folded, settings.limit, in_period | (not settings.since and not settings.until))
    split = assign(index, folded, chosen, settings) if hold_out else np.where(chosen, TRAIN, UNUSED)
    return Selection(split, turns_to_answer(index, folded, split, settings, index.wanted))
