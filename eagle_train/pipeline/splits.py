"""The run's usable samples, by split."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.pipeline.run import Run
from eagle_train.recipe.model import TrainSettings
from eagle_train.records import Split
from eagle_train.training.schedule import Item


def items(run: Run, split: Split, *, replay: bool = False) -> list[Item]:
    """A reply of one token has nothing to draft."""
    rows = (row for row in run.rows if (row.split, row.replay) == (split, replay))
    found = (
        Item(row.key, row.conversation, sizes[0], sizes[1] - 1, row.weight)
        for row in rows
        if (sizes := run.sizes(row.key))
    )
    return [item for item in found if item.supervised > 0]


def keys(run: Run, split: Split, *, replay: bool = False) -> list[str]:
    return [item.key for item in items(run, split, replay=replay)]


def training_items(run: Run, settings: TrainSettings) -> list[Item]:
    """Replay is thinned to its ratio, with another sample of it in each epoch."""
    own, replay = items(run, "train"), items(run, "train", replay=True)
    own_tokens, replay_tokens = (
        sum(item.supervised * item.weight for item in part) for part in (own, replay)
    )
    thinning = min(1.0, settings.replay_ratio * own_tokens / max(replay_tokens, 1))
    return own + [replace(item, weight=item.weight * thinning) for item in replay]


def token_counts(run: Run, members: Iterable[Item], vocab_size: int) -> Tensor:
    """[V] how often each token is one to draft."""
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for item in members:
        reply = run.tokens(item.key)[item.prompt_tokens + 1 :]
        counts.index_add_(0, reply, torch.ones_like(reply))
    return counts
