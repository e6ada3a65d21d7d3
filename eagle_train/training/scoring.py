"""Predict, round for round, what an engine would accept of a head's greedy drafts.

On replies that were sampled, a match has the probability with which vLLM accepts a greedy draft.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from eagle_train.acceptance import Acceptance, play_rounds
from eagle_train.drafts.base import Head
from eagle_train.drafts.packing import pack
from eagle_train.ops.attention import Attention, tiled_attention
from eagle_train.records import Features

BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Scored:
    key: str
    prompt_tokens: int
    rounds: dict[int, list[int]]
    """For each k that was scored, the drafts accepted in each round."""
    first_drafts: list[int]
    agreed: int = 0
    """How many first drafts are the target's top token. Unlike `rounds`, that does not depend on the sampling."""
    reply_tokens: int = 0


def total(scores: Iterable[Scored], k: int) -> Acceptance:
    return Acceptance.of((count for scored in scores for count in scored.rounds[k]), k)


def batches(samples: Iterable[Features]) -> Iterator[list[Features]]:
    batch: list[Features] = []
    for sample in samples:
        if sample.reply_length < 2:
            continue
        if batch and sum(len(member.tokens) for member in (*batch, sample)) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


@torch.no_grad()
def score_together(
    head: Head, members: Sequence[Features], ks: Sequence[int], kernel: Attention
) -> list[Scored]:
    """In one batch. Each needs a reply of at least two tokens."""
    batch, runs, scores = pack(members, head.draft_ids.device), {}, []
    for k, drafts in zip(ks, head.greedy_drafts(batch, ks, kernel), strict=True):
        labels = torch.stack([batch.labels.roll(-step) for step in range(k)])
        right = (drafts == labels) & batch.has_label(k)
        runs[k] = right.long().cumprod(0).sum(0).cpu().split(batch.lengths)
    first, agrees = (x.cpu().split(batch.lengths) for x in (drafts[0], drafts[0] == batch.top_ids[:, 0]))
    lengths = {each.key: (each.prompt_length, each.reply_length) for each in members}
    for at, key in enumerate(batch.keys):
        rounds = {k: play_rounds(runs[k][at].tolist()) for k in ks}
        prompt, reply = lengths[key]
        scores.append(Scored(key, prompt, rounds, first[at].tolist(), int(agrees[at].sum()), reply))
    return scores


def score(
    head: Head, samples: Iterable[Features], ks: Sequence[int], kernel: Attention = tiled_attention
) -> list[Scored]:
    """Replies of one token have no rounds, and are left out."""
    return [scored for members in batches(samples) for scored in score_together(head, members, ks, kernel)]
