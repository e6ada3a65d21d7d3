"""What the draft vocabulary allows, and whether its map is the one that the head was trained with."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from eagle_train.acceptance import Acceptance, play_rounds
from eagle_train.assess.diagnosis.trial import Trial
from eagle_train.drafts.kinds import kind_of
from eagle_train.records import Features

WORKING, CLEARLY_MORE = 0.3, 0.12
"""On foreign traffic a learned map gains a little by undoing the head's habits, and the result is still poor."""

Pairs = list[list[tuple[int, int]]]
"""For each reply, a cue and the token to draft at each position."""


def ceiling(draft_ids: Tensor, samples: Sequence[Features], k: int) -> tuple[float, float]:
    """The share of the replies' tokens that the head has, and the length that it would reach if it never erred."""
    rounds, known = [], []
    for sample in samples:
        inside = torch.isin(sample.tokens[sample.prompt_length + 1 :], draft_ids.cpu()).tolist()
        runs = [0]
        for has in reversed(inside):
            runs.append(min(k, runs[-1] + 1) * has)
        rounds += play_rounds(runs[:0:-1])
        known += inside
    return sum(known) / max(len(known), 1), Acceptance.of(rounds, k).length


def _table_accuracy(replies: Pairs) -> float:
    """Of a table from cue to token, learned for each reply from the other replies."""
    table: dict[int, Counter[int]] = defaultdict(Counter)
    for cue, token in (pair for reply in replies for pair in reply):
        table[cue][token] += 1
    right = 0
    for reply in replies:
        own: dict[int, Counter[int]] = defaultdict(Counter)
        for cue, token in reply:
            own[cue][token] += 1
        for cue, tokens in own.items():
            right += sum(tokens[guess] for guess, _ in (table[cue] - tokens).most_common(1))
    return right / max(sum(map(len, replies)), 1)


def relearned_map(trial: Trial, samples: Sequence[Features], other_target: bool) -> float | None:
    """The first-draft accuracy under a map learned from these replies, if that shows the head's own to be wrong.

    Even a head for another target chooses its row by the last token, so the rows must tell nearly as much as that
    token. They must tell clearly more if there are signs of an `other_target`, or if the head has a Markov head:
    such a one follows the last token even before any training. A whole vocabulary has no map.
    """
    spec = trial.wiring.spec
    if spec.draft_vocab_size == spec.vocab_size:
        return None
    replies = {sample.key: sample.tokens[sample.prompt_length :].tolist() for sample in samples}
    by_row = [list(zip(s.first_drafts, replies[s.key][1:], strict=True)) for s in trial.scores]
    by_token = [list(zip(replies[s.key], replies[s.key][1:], strict=False)) for s in trial.scores]
    learned, from_token = _table_accuracy(by_row), _table_accuracy(by_token)
    follows_token = other_target or kind_of(spec).token_rows(spec)
    enough = from_token + CLEARLY_MORE if follows_token else 0.8 * from_token
    return learned if learned > max(WORKING, trial.first + CLEARLY_MORE, enough) else None
