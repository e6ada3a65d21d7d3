"""N-gram drafting, which needs no head: copy what followed the same tokens earlier."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eagle_train.acceptance import play_rounds

LONGEST, SHORTEST = 4, 2
"""vLLM's `prompt_lookup_max` and `prompt_lookup_min`."""


def _sources(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each position, the end of the first earlier copy of the longest n-gram that ends there, or -1."""
    sources, grams, base = np.full(len(tokens), -1), tokens, tokens.max() + 1
    for size in range(2, LONGEST + 1):
        _, first, grams = np.unique(grams[:-1] * base + tokens[size - 1 :], True, True)
        if size >= SHORTEST:
            np.copyto(
                sources[size - 1 :], first[grams] + size - 1, where=first[grams] < np.arange(len(grams))
            )
    return sources


def ngram_passes(tokens: ArrayLike, prompt_length: int, ks: Sequence[int]) -> list[tuple[list[int], int]]:
    """For each k, the drafts accepted in each pass of the target, and how many were made in all of them.

    A pass for which nothing matched counts, with none.
    """
    ids = np.asarray(tokens, np.int64)
    last = np.arange(prompt_length, len(ids) - 1)[:, None]
    source, ahead = _sources(ids)[last], np.arange(1, max(ks) + 1)
    drafted, wanted = source + ahead, last + ahead
    made = (source >= 0) & (drafted <= last)
    right = made & (wanted < len(ids)) & (ids.take(drafted, mode="clip") == ids.take(wanted, mode="clip"))
    runs, passes = right.cumprod(1).sum(1), []
    for k in ks:
        rounds = play_rounds(runs.clip(max=k).tolist())
        starts = np.cumsum([0, *rounds], dtype=np.int64)[:-1] + np.arange(len(rounds))
        passes.append((rounds, int(made[starts, :k].sum())))
    return passes


def ngram_rounds(tokens: ArrayLike, prompt_length: int, k: int) -> list[int]:
    return ngram_passes(tokens, prompt_length, [k])[0][0]
