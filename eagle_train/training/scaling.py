"""A model of how much faster several ranks train than one.

It counts the arithmetic of the schedule's own steps, shared out as the loader shares them, and of Muon on each
matrix's owner. It takes all arithmetic to run at one rate, and reading states and talking to be free.
"""

from collections.abc import Sequence

import numpy as np

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.kinds import meta_head
from eagle_train.records import Hyperparameters
from eagle_train.training.costs import Costs
from eagle_train.training.examples import Examples
from eagle_train.training.optimizer import muon_shapes, orthogonalising_flops, owners_of
from eagle_train.training.schedule import Schedule
from eagle_train.training.sharing import share

STRETCHES, STRETCH = 4, 10


def some_steps(schedule: Schedule, stretches: int = STRETCHES) -> list[Examples]:
    """Spread over the run. They are taken in stretches, as neighbouring steps differ in their samples' lengths."""
    starts = (len(schedule) * stretch // stretches for stretch in range(stretches))
    numbers = {number for start in starts for number in range(start, min(start + STRETCH, len(schedule)))}
    return [schedule[number] for number in sorted(numbers)]


class Scaling:
    def __init__(self, spec: HeadSpec, hyper: Hyperparameters, micro_batch_tokens: int) -> None:
        head = meta_head(spec)
        self.costs, self.micro_batch_tokens = Costs(head, hyper), micro_batch_tokens
        self.matrices = muon_shapes(head.inner(), head.inner(), hyper)

    def update(self, ranks: int) -> float:
        """The operations of the rank that has the most to orthogonalise."""
        loads = [0] * ranks
        for name, owner in owners_of(self.matrices, ranks).items():
            loads[owner] += orthogonalising_flops(self.matrices[name])
        return max(loads)

    def step(self, step: Examples, ranks: int) -> float:
        """The operations that a step must wait for: the dearest micro-batch of each round, and then the update."""
        shares = share(step, ranks, self.micro_batch_tokens, self.costs)
        costs = np.array([[self.costs.batch(step[rows]) for rows in own] for own in shares])
        return float(costs.max(0).sum()) + self.update(ranks)

    def speedup(self, steps: Sequence[Examples], ranks: int) -> float:
        return sum(self.step(step, 1) for step in steps) / sum(self.step(step, ranks) for step in steps)
