"""The run's usable samples, by split."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eagle_train.recipe.model import TrainSettings
from eagle_train.records import Split
from eagle_train.run.folder import StoredRun
from eagle_train.store.keys import Mask
from eagle_train.training.examples import Example, Examples
from eagle_train.training.schedule import epoch_tokens

CHEAP_PROMPT = 512


def _rows(run: StoredRun, split: Split, replay: bool) -> NDArray[np.intp]:
    """A reply of one token has nothing to draft."""
    chosen = run.index.column(lambda kind: (kind.split, kind.replay) == (split, replay))
    rows = np.flatnonzero(chosen & run.usable() & (run.holdings.reply_tokens > 1))
    alone = _alone(run, rows)
    return np.concatenate([rows[~alone], rows[alone]]) if alone.any() else rows


def _alone(run: StoredRun, rows: NDArray[np.intp]) -> Mask:
    """Beside its parent, a branch shares the history. Where that is cheap, it is shuffled apart, to vary the steps."""
    return run.index.is_branch[rows] & (run.holdings.prompt_tokens[rows] <= CHEAP_PROMPT)


def _examples(run: StoredRun, rows: NDArray[np.intp]) -> Examples:
    index, held = run.index, run.holdings
    weight = index.column(lambda kind: kind.weight, np.float64)[rows]
    conversation, alone = index.conversation[rows], _alone(run, rows)
    conversation[alone] = index.conversation.max(initial=0) + 1 + rows[alone]
    return Examples(
        index.keys[rows],
        conversation,
        held.prompt_tokens[rows],
        held.reply_tokens[rows] - 1,
        weight,
    )


def examples(run: StoredRun, split: Split, *, replay: bool = False) -> Examples:
    return _examples(run, _rows(run, split, replay))


def keys(run: StoredRun, split: Split, *, replay: bool = False) -> list[str]:
    return examples(run, split, replay=replay).hex_keys()


def training_examples(run: StoredRun, settings: TrainSettings) -> Examples:
    """Replay is thinned to its ratio, with another sample of it in each epoch."""
    own = _rows(run, "train", False)
    both = _examples(run, np.concatenate([own, _rows(run, "train", True)]))
    new_tokens, replay_tokens = epoch_tokens(both[: len(own)]), epoch_tokens(both[len(own) :])
    both.weight[len(own) :] *= min(1.0, settings.replay_ratio * new_tokens / max(replay_tokens, 1))
    return both


def token_counts(run: StoredRun, members: Iterable[Example]) -> Tensor:
    """[V] how often each token is one to draft."""
    counts = torch.zeros(run.target.vocab_size, dtype=torch.long)
    for example in members:
        reply = run.tokens(example.key, example.prompt_tokens + 1)
        counts.index_add_(0, reply, torch.ones_like(reply))
    return counts


def _own(run: StoredRun) -> Examples:
    rows = _rows(run, "train", False)
    return _examples(run, rows[~run.index.is_branch[rows]])


def own_tokens(run: StoredRun) -> float:
    """Those of an epoch that are neither replay nor of branches."""
    return epoch_tokens(_own(run))


def distinct_tokens(run: StoredRun) -> int:
    """The same, each counted once: a weight makes traffic neither scarce nor ample."""
    return int(_own(run).supervised.sum())
