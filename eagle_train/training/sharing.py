"""Cut a step into micro-batches, and deal them to the ranks.

Under ZeRO 2 the ranks add up their gradients after every micro-batch, so a round of micro-batches lasts as long
as its dearest. It is the rounds that must be even, and not only each rank's total.
"""

import math
from bisect import bisect_right
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from eagle_train.training.costs import Costs
from eagle_train.training.examples import Examples

CONTEXT_ROW_COST = 0.1
"""What a prompt row counts toward a micro-batch's size, beside a live row: it gives one key and value."""
HALVINGS = 10
"""In the search for the lowest cap on a micro-batch's cost."""


def _sums(values: NDArray[np.float64]) -> memoryview:
    return np.concatenate([[0.0], values.cumsum()]).data


class _Line:
    """Samples by conversation, with the longest histories first. Micro-batches are stretches of it."""

    def __init__(self, examples: Examples, micro_batch_tokens: int, costs: Costs) -> None:
        _, conversation = np.unique(examples.conversation, return_inverse=True)
        longest = np.zeros(len(examples), examples.prompt_tokens.dtype)
        np.maximum.at(longest, conversation, examples.prompt_tokens)
        self.rows = np.lexsort((-examples.prompt_tokens, conversation, -longest[conversation]))
        line, opens = examples[self.rows], np.diff(conversation[self.rows], prepend=-1) != 0

        # A stretch pays for its first sample's history, and for that of each conversation that opens in it.
        histories = costs.histories(line)
        self._costs = _sums(costs.replies(line) + histories * opens)
        self._entering = (histories * ~opens).data

        # Its longest history is free of the limit, or the turns of a long session would each go alone.
        prompts = CONTEXT_ROW_COST * line.prompt_tokens
        sizes = np.asarray(_sums(line.supervised + prompts * opens))
        following = np.append(np.flatnonzero(opens)[1:], len(line))[opens.cumsum() - 1]
        start = sizes[:-1] + prompts * opens + micro_batch_tokens + 1e-6
        alone = np.minimum(following, sizes.searchsorted(start, "right") - 1)
        longer = np.maximum(np.append(prompts, 0)[following] - prompts, 0)
        joined = sizes.searchsorted(start + longer, "right") - 1
        self._furthest = np.where(joined > following, joined, alone).data

    def cost(self, start: int, end: int) -> float:
        return self._costs[end] - self._costs[start] + self._entering[start]

    def cut(self, cap: float) -> list[tuple[int, int]]:
        """Each stretch is as long as its size and the cap on its cost allow, and has at least one sample."""
        bounds = [at := 0]
        while at < len(self.rows):
            most, furthest = self._costs[at] - self._entering[at] + cap, max(self._furthest[at], at + 1)
            bounds.append(at := max(at + 1, bisect_right(self._costs, most, at, furthest + 1) - 1))
        return list(pairwise(bounds))


def share(step: Examples, ranks: int, micro_batch_tokens: int, costs: Costs) -> list[list[NDArray[np.intp]]]:
    """Each rank's micro-batches, as rows of `step`. All ranks get equally many, so some may be empty.

    There are as few rounds as the size of a micro-batch allows. To fill them, dear micro-batches are cut
    shorter, though each new one computes its history again. Those of like cost then make a round.
    """
    line = _Line(step, micro_batch_tokens, costs)

    def dearest_first(cap: float) -> list[tuple[int, int]]:
        return sorted(line.cut(cap), key=lambda stretch: -line.cost(*stretch))

    def duration(stretches: list[tuple[int, int]]) -> float:
        return sum(line.cost(*stretch) for stretch in stretches[::ranks])

    best = dearest_first(math.inf)
    places, low, high = math.ceil(len(best) / ranks) * ranks, 0.0, line.cost(*best[0])
    for _ in range(HALVINGS if ranks > 1 else 0):
        cap = (low + high) / 2
        if len(tried := dearest_first(cap)) > places:
            low = cap
        else:
            best, high = min(best, tried, key=duration), cap
    batches = [line.rows[start:end] for start, end in best] + [line.rows[:0]] * (places - len(best))
    return [batches[rank::ranks] for rank in range(ranks)]
