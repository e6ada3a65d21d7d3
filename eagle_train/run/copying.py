"""Copying tasks: made-up replies that quote their own context, so that a head learns to do so.

A task follows its parent's prompt with a scrambled passage, and its reply is spans of the two. The passage
cannot be learned by heart. The target only reads a task, and its predictions are the labels as everywhere.
A task holds no token from outside its parent, so `forget` can erase all that came from a conversation.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from eagle_train.recipe.model import Recipe
from eagle_train.records import Sample
from eagle_train.run.attempt import Run
from eagle_train.store.keys import Keys, as_text, positions

SHORTEST, LONGEST = 24, 144
"""A task's tokens, of which the passage has a third."""
SCRAMBLED = 0.3
SPAN = 8, 24
LONG_PROMPT = 512
"""From this length on, half of the spans are from the prompt."""
HUGE_PROMPT, KEPT_WHOLE = 8192, 1 / 8
"""Of a longer prompt, most tasks have only so many first tokens, since each task sends its prompt anew."""
MATCH, MEASURED = 5, 256
LEAST_COPIED = 0.1


def quotes(samples: Iterable[tuple[ArrayLike, int]]) -> bool:
    """Whether a tenth of these replies' tokens have followed the same five tokens earlier in their sample. Each
    sample is its tokens and its prompt's length."""
    copied = total = 0
    for ids, prompt in samples:
        tokens = np.asarray(ids, np.int32)
        total += len(tokens) - prompt
        if len(tokens) > MATCH:
            runs = sliding_window_view(tokens, MATCH + 1).copy().view(f"V{tokens.itemsize * (MATCH + 1)}")
            repeats = np.ones(len(runs), bool)
            repeats[np.unique(runs, return_index=True)[1]] = False
            copied += int(repeats[max(prompt - MATCH, 0) :].sum())
    return copied >= LEAST_COPIED * max(total, 1)


def allowed(recipe: Recipe) -> bool:
    """A task is no longer than a reply may be."""
    return recipe.generate.max_tokens >= SHORTEST


def suits(run: Run, rows: NDArray[np.intp]) -> bool:
    """Whether these replies quote. Without final states, a prefill would give no predictions to learn from."""
    if not (len(rows) and allowed(run.recipe)):
        return False
    if run.store.open(run.index.keys.item(rows[0]).hex()).final is None:
        return False
    rows = rows[:: len(rows) // MEASURED + 1]
    tokens = (run.tokens(key).numpy() for key in as_text(run.index.keys[rows]))
    return quotes(zip(tokens, run.holdings.prompt_tokens[rows].tolist(), strict=True))


def task_length(run: Run, prompt_tokens: int) -> int:
    """0 where there is no room for one."""
    length = min(LONGEST, run.recipe.generate.max_tokens, run.target.context - prompt_tokens)
    return length * (length >= SHORTEST)


def in_reading_order(run: Run, keys: Keys) -> Keys:
    """Tasks with a whole huge prompt go before the others. In turns with those, each would be prefilled anew."""
    rows = positions(keys, run.index.keys)
    later = run.index.is_task[rows] & (run.holdings.prompt_tokens[rows] <= HUGE_PROMPT + LONGEST // 3)
    return keys[later.argsort(kind="stable")]


def _without_stops(run: Run, tokens: list[int]) -> NDArray[np.int64]:
    array = np.array(tokens)
    kept = array[~np.isin(array, list(run.target.stop_ids))]
    return kept if len(kept) else array


def _span(chance: np.random.RandomState, tokens: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    start = chance.randint(max(len(tokens) - size, 0) + 1)
    return tokens[start : start + size]


def tasks_of(run: Run, parent: Sample, keys: Iterable[str]) -> Iterator[Sample]:
    """The same key gives the same task."""
    length = task_length(run, len(parent.prompt))
    size = length // 3
    recent = _without_stops(run, parent.tokens[-max(len(parent.reply), size) :])
    vocabulary = np.unique(_without_stops(run, parent.tokens))
    whole, start = ((ids, _without_stops(run, ids)) for ids in (parent.prompt, parent.prompt[:HUGE_PROMPT]))
    for key in keys:
        chance = np.random.RandomState(int(key[:8], 16))
        prompt, quotable = start if len(parent.prompt) > HUGE_PROMPT and chance.rand() > KEPT_WHOLE else whole
        others, scrambled = chance.choice(vocabulary, size), chance.rand(size) < SCRAMBLED
        passage = np.where(scrambled, others, np.resize(_span(chance, recent, size), size))
        reply: list[int] = []
        while len(reply) < length - size:
            source = quotable if 2 * chance.rand() < min(len(quotable) / LONG_PROMPT, 1) else passage
            reply += _span(chance, source, chance.randint(SPAN[0], SPAN[1] + 1)).tolist()
        yield Sample(key, prompt + passage.tolist(), reply[: length - size])
