"""What samples cost to train on, in floating-point operations."""

import math

import numpy as np
from numpy.typing import NDArray

from eagle_train.drafts.base import Head
from eagle_train.records import Hyperparameters
from eagle_train.training.examples import Examples


class Costs:
    """A prefix that different conversations share is counted for each, as the examples do not show it."""

    def __init__(self, head: Head, hyper: Hyperparameters) -> None:
        self.flops, self.window = head.row_flops(hyper), head.spec.sliding_window or math.inf

    def replies(self, examples: Examples) -> NDArray[np.float64]:
        """What each adds to a micro-batch that already has its rows."""
        flops, before = self.flops, examples.prompt_tokens + examples.supervised / 2
        pairs = flops.live_pair * np.minimum(before, self.window) + flops.far_pair * before
        return np.minimum(examples.supervised, flops.most_live) * (flops.live + pairs)

    def histories(self, examples: Examples) -> NDArray[np.float64]:
        """Of each one's rows. A micro-batch pays for only the longest of a conversation."""
        rows = examples.prompt_tokens + examples.supervised.astype(float)
        return rows * (self.flops.row + self.flops.row_pair * np.minimum(rows / 2, self.window))

    def batch(self, examples: Examples) -> float:
        _, conversation = np.unique(examples.conversation, return_inverse=True)
        longest = np.zeros(len(examples))
        np.maximum.at(longest, conversation, self.histories(examples))
        return float(self.replies(examples).sum() + longest.sum())
