"""Which samples make each step, and how a step is shared among ranks.

Steps depend only on the data and the seed, so a run resumes on any number of ranks.
"""

import random
from collections.abc import Sequence
from itertools import groupby

from eagle_train.records import Hyperparameters
from eagle_train.training.examples import Example, Examples

CONTEXT_ROW_COST = 0.1
"""A prompt row's cost beside a live row's: it gives one key and value, and no steps."""


def epoch_tokens(examples: Examples) -> float:
    return float(examples.supervised @ examples.weight)


def plan_steps(examples: Examples, hyper: Hyperparameters) -> list[list[Example]]:
    """Conversations are shuffled whole, so that their turns meet in a batch and share their history."""
    conversations = [list(turns) for _, turns in groupby(examples, lambda example: example.conversation)]
    steps: list[list[Example]] = []
    filled = hyper.batch_tokens
    for epoch in range(hyper.epochs):
        chance = random.Random(f"{hyper.seed}/{epoch}")
        drawn = [turns for turns in conversations for _ in range(int(turns[0].weight + chance.random()))]
        chance.shuffle(drawn)
        for example in (example for turns in drawn for example in turns):
            if filled >= hyper.batch_tokens:
                steps.append([])
                filled = 0
            steps[-1].append(example)
            filled += example.supervised
    return steps


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    rising = int(steps * warmup)
    return (step + 1) / (rising + 1) if step < rising else (steps - step) / (steps - rising)


def cost(examples: Sequence[Example]) -> float:
    """A conversation's history is counted once."""
    longest: dict[int, int] = {}
    for example in examples:
        longest[example.conversation] = max(longest.get(example.conversation, 0), example.prompt_tokens)
    return sum(example.supervised for example in examples) + CONTEXT_ROW_COST * sum(longest.values())


def _fill(examples: Sequence[Example], limit: float) -> list[list[Example]]:
    """One history is free, or the turns of a long session would each go alone and each compute it."""
    groups: list[list[Example]] = []
    for example in examples:
        joined = [*groups[-1], example] if groups else []
        if not joined or cost(joined) - CONTEXT_ROW_COST * max(each.prompt_tokens for each in joined) > limit:
            groups.append([])
        groups[-1].append(example)
    return groups


def share(step: Sequence[Example], ranks: int, micro_batch_tokens: int) -> list[list[list[Example]]]:
    """Each rank's micro-batches, balanced by cost. All ranks get equally many, so some may be empty."""
    limit = min(micro_batch_tokens, cost(step) / ranks)
    units = [
        unit
        for _, turns in groupby(step, lambda example: example.conversation)
        for unit in _fill(list(turns), limit)
    ]
    loads: list[list[Example]] = [[] for _ in range(ranks)]
    costs = [0.0] * ranks
    for unit in sorted(units, key=cost, reverse=True):
        lightest = costs.index(min(costs))
        loads[lightest] += unit
        costs[lightest] += cost(unit)
    batches = [_fill(load, micro_batch_tokens) for load in loads]
    rounds = max(map(len, batches))
    return [own + [[] for _ in range(rounds - len(own))] for own in batches]
