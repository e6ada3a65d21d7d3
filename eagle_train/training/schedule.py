"""Which samples make each step, and how a step is shared among ranks.

Steps depend only on the data and the seed, so a run resumes on any number of ranks.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from eagle_train.training.method import Method

CONTEXT_ROW_COST = 0.1
"""A prompt row's cost beside a live row's: it gives one key and value, and no steps."""


@dataclass(frozen=True)
class Item:
    key: str
    conversation: str
    prompt_tokens: int
    supervised: int
    weight: float = 1.0


def epoch_tokens(items: Sequence[Item]) -> float:
    return sum(item.supervised * item.weight for item in items)


def plan_steps(items: Sequence[Item], method: Method) -> list[list[Item]]:
    """Conversations are shuffled whole, so that their turns meet in a batch and share their history."""
    conversations = [list(turns) for _, turns in groupby(items, lambda item: item.conversation)]
    steps: list[list[Item]] = []
    filled = method.batch_tokens
    for epoch in range(method.epochs):
        chance = random.Random(f"{method.seed}/{epoch}")
        drawn = [turns for turns in conversations for _ in range(int(turns[0].weight + chance.random()))]
        chance.shuffle(drawn)
        for item in (item for turns in drawn for item in turns):
            if filled >= method.batch_tokens:
                steps.append([])
                filled = 0
            steps[-1].append(item)
            filled += item.supervised
    return steps


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at `step`, counted from 0."""
    rising = int(steps * warmup)
    return (step + 1) / (rising + 1) if step < rising else (steps - step) / (steps - rising)


def cost(items: Sequence[Item]) -> float:
    """A conversation's history is counted once."""
    longest: dict[str, int] = {}
    for item in items:
        longest[item.conversation] = max(longest.get(item.conversation, 0), item.prompt_tokens)
    return sum(item.supervised for item in items) + CONTEXT_ROW_COST * sum(longest.values())


def _fill(items: Sequence[Item], limit: float) -> list[list[Item]]:
    """One history is free, or the turns of a long session would each go alone and each compute it."""
    groups: list[list[Item]] = []
    for item in items:
        joined = [*groups[-1], item] if groups else []
        if not joined or cost(joined) - CONTEXT_ROW_COST * max(each.prompt_tokens for each in joined) > limit:
            groups.append([])
        groups[-1].append(item)
    return groups


def share(step: Sequence[Item], ranks: int, micro_batch_tokens: int) -> list[list[list[Item]]]:
    """Each rank's micro-batches, balanced by cost. All ranks get equally many, so some may be empty."""
    limit = min(micro_batch_tokens, cost(step) / ranks)
    units = [
        unit
        for _, turns in groupby(step, lambda item: item.conversation)
        for unit in _fill(list(turns), limit)
    ]
    loads: list[list[Item]] = [[] for _ in range(ranks)]
    costs = [0.0] * ranks
    for unit in sorted(units, key=cost, reverse=True):
        lightest = costs.index(min(costs))
        loads[lightest] += unit
        costs[lightest] += cost(unit)
    batches = [_fill(load, micro_batch_tokens) for load in loads]
    rounds = max(map(len, batches))
    return [own + [[] for _ in range(rounds - len(own))] for own in batches]
