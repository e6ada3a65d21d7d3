"""The run's usable samples, by split."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.recipe.model import TrainSettings
from eagle_train.records import Split
from eagle_train.run.folder import StoredRun
from eagle_train.training.schedule import Example


def examples(run: StoredRun, split: Split, *, replay: bool = False) -> list[Example]:
    """A reply of one token has nothing to draft."""
    return [
        Example(each.key, each.conversation, sizes[0], sizes[1] - 1, each.weight)
        for each in run.index
        if (each.split, each.replay) == (split, replay) and (sizes := run.sizes(each.key)) and sizes[1] > 1
    ]


def keys(run: StoredRun, split: Split, *, replay: bool = False) -> list[str]:
    return [example.key for example in examples(run, split, replay=replay)]


def training_examples(run: StoredRun, settings: TrainSettings) -> list[Example]:
    """Replay is thinned to its ratio, with another sample of it in each epoch."""
    own, replay = examples(run, "train"), examples(run, "train", replay=True)
    own_tokens, replay_tokens = (
        sum(example.supervised * example.weight for example in part) for part in (own, replay)
    )
    thinning = min(1.0, settings.replay_ratio * own_tokens / max(replay_tokens, 1))
    return own + [replace(example, weight=example.weight * thinning) for example in replay]


def token_counts(run: StoredRun, members: Iterable[Example]) -> Tensor:
    """[V] how often each token is one to draft."""
    counts = torch.zeros(run.target.vocab_size, dtype=torch.long)
    for example in members:
        reply = run.tokens(example.key)[example.prompt_tokens + 1 :]
        counts.index_add_(0, reply, torch.ones_like(reply))
    return counts
