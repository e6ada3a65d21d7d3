"""The run's usable samples, by split."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from eagle_train.recipe.model import TrainSettings
from eagle_train.records import Split
from eagle_train.run.folder import StoredRun
from eagle_train.training.examples import Example, Examples
from eagle_train.training.schedule import epoch_tokens


def _examples(run: StoredRun, split: Split, replays: tuple[bool, ...]) -> tuple[Examples, np.ndarray]:
    """A reply of one token has nothing to draft."""
    numbers: dict[str, int] = {}
    rows = [
        (
            bytes.fromhex(each.key),
            numbers.setdefault(each.conversation, len(numbers)),
            sizes[0],
            sizes[1] - 1,
            each.weight,
            replay,
        )
        for replay in replays
        for each in run.index
        if (each.split, each.replay) == (split, replay) and (sizes := run.sizes(each.key)) and sizes[1] > 1
    ]
    table = np.array(rows, "V16,i4,i4,i4,f8,?")
    return Examples(*(table[f"f{at}"].copy() for at in range(5))), table["f5"]


def examples(run: StoredRun, split: Split, *, replay: bool = False) -> Examples:
    return _examples(run, split, (replay,))[0]


def keys(run: StoredRun, split: Split, *, replay: bool = False) -> list[str]:
    return [example.key for example in examples(run, split, replay=replay)]


def training_examples(run: StoredRun, settings: TrainSettings) -> Examples:
    """Replay is thinned to its ratio, with another sample of it in each epoch."""
    both, replay = _examples(run, "train", (False, True))
    own_tokens, replay_tokens = epoch_tokens(both[~replay]), epoch_tokens(both[replay])
    both.weight[replay] *= min(1.0, settings.replay_ratio * own_tokens / max(replay_tokens, 1))
    return both


def token_counts(run: StoredRun, members: Iterable[Example]) -> Tensor:
    """[V] how often each token is one to draft."""
    counts = torch.zeros(run.target.vocab_size, dtype=torch.long)
    for example in members:
        reply = run.tokens(example.key)[example.prompt_tokens + 1 :]
        counts.index_add_(0, reply, torch.ones_like(reply))
    return counts
