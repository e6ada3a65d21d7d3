"""Which samples make each step.

Steps depend only on the data and the seed, so a run resumes on any number of ranks. Conversations are shuffled
whole, so that their turns meet in a batch and share their history. Long ones are then brought together with
others of their length: alone among short ones, a session would keep all the other ranks waiting.
"""

import random
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eagle_train.records import Hyperparameters
from eagle_train.training.examples import Examples

LONG_PROMPT = 4096
"""Conversations without a longer prompt stay as they were shuffled. Stopped runs need this to stay as it is."""

Rows = NDArray[np.int32]


def epoch_tokens(examples: Examples) -> float:
    return float(examples.supervised @ examples.weight)


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    rising = int(steps * warmup)
    return (step + 1) / (rising + 1) if step < rising else (steps - step) / (steps - rising)


def _tokens_before(tokens: NDArray[np.integer]) -> NDArray[np.int64]:
    """For each, and for the end."""
    before = np.zeros(len(tokens) + 1, np.int64)
    before[1:] = tokens
    return before.cumsum(out=before)


class _Epoch(NamedTuple):
    number: int
    rows: Rows
    bounds: "array[int]"
    """Where in `rows` each step begins, and then the end. The rows before the first finish an earlier step."""
    lacking: int
    """The tokens that its last step still needs."""


class Schedule:
    """A run's steps. It holds one epoch's order at a time, so they are quickest to take in turn."""

    def __init__(self, examples: Examples, hyper: Hyperparameters) -> None:
        self._hyper, self._keys = hyper, examples.key
        self._prompts, self._supervised = examples.prompt_tokens, examples.supervised
        # Each conversation's first row, and then the end.
        self._first = np.flatnonzero(np.diff(examples.conversation, prepend=-1, append=-1)).astype(np.int32)
        self._weights, which = np.unique(examples.weight[self._first[:-1]]), examples.weight[self._first[:-1]]
        self._weight_of = self._weights.searchsorted(which).astype(np.min_scalar_type(len(self._weights)))
        del which
        self._held: _Epoch | None = None
        self._steps_before, self._lacking = [0], [0]
        for number in range(hyper.epochs):
            self._steps_before.append(self._steps_before[-1] + len(self._epoch(number).bounds) - 1)
            self._lacking.append(self._epoch(number).lacking)

    def __len__(self) -> int:
        return self._steps_before[-1]

    def __iter__(self) -> Iterator[Examples]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, step: int) -> Examples:
        """A step's samples, counted from 0."""
        number = bisect_right(self._steps_before, step) - 1
        at, bounds = step - self._steps_before[number], self._epoch(number).bounds
        rows = self._epoch(number).rows[bounds[at] : bounds[at + 1]].copy()
        while (number := number + 1) < self._hyper.epochs and self._steps_before[number] == step + 1:
            rows = np.concatenate([rows, self._epoch(number).rows[: self._epoch(number).bounds[0]]])
        conversation = self._first.searchsorted(rows, "right").astype(np.int32) - 1
        sizes = self._prompts[rows], self._supervised[rows]
        return Examples(self._keys[rows], conversation, *sizes, np.ones(len(rows)))

    def _epoch(self, number: int) -> _Epoch:
        """A step is filled until it has its tokens, from the next epoch if need be."""
        if self._held is None or self._held.number != number:
            self._held = None
            rows = self._turns(self._conversations(number))
            before, bounds, goal = (
                _tokens_before(self._supervised[rows]).data,
                array("i"),
                self._lacking[number],
            )
            while (at := bisect_left(before, goal)) < len(rows):
                bounds.append(at)
                goal = before[at] + self._hyper.batch_tokens
            bounds.append(len(rows))
            self._held = _Epoch(number, rows, bounds, goal - before[-1])
        return self._held

    def _conversations(self, epoch: int) -> Rows:
        """In an epoch's order, and each as often as its weight. Stopped runs need this to stay as it is."""
        hyper, every = self._hyper, np.arange(len(self._weight_of), dtype=np.int32)
        chance, weights = random.Random(f"{hyper.seed}/{epoch}"), self._weights[self._weight_of]
        if hyper.sorted_steps is None:
            drawn = every.repeat(
                np.fromiter((int(each + chance.random()) for each in weights.data), np.int32)
            )
            chance.shuffle(drawn.data)  # type: ignore[arg-type]
            return drawn
        # Unlike numpy's newer generators, this one gives the same numbers in every release.
        frozen = np.random.RandomState(chance.getrandbits(32))
        weights += frozen.random_sample(len(weights))
        drawn = every.repeat(weights.astype(np.int32))
        del every, weights
        frozen.shuffle(drawn)
        return self._by_length(drawn, hyper.sorted_steps * hyper.batch_tokens)

    def _by_length(self, drawn: Rows, tokens: int) -> Rows:
        """Sorted within each stretch of that many tokens, the longest first."""
        order = _tokens_before(np.add.reduceat(self._supervised, self._first[:-1], dtype=np.int32)[drawn])[
            :-1
        ]
        order //= tokens
        order <<= 32
        order -= np.maximum.reduceat(self._prompts, self._first[:-1])[drawn].clip(min=LONG_PROMPT)
        return drawn[order.argsort(kind="stable")]

    def _turns(self, conversations: Rows) -> Rows:
        ends = self._first[conversations + 1]
        lengths = ends - self._first[conversations]
        rows = (ends - lengths.cumsum(dtype=np.int32)).repeat(lengths)
        rows += np.arange(len(rows), dtype=np.int32)
        return rows
