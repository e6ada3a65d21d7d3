"""Predict, round for round, what an engine would accept of a head's greedy drafts.

While drafts are right they equal the reply's tokens, so the training unroll computes them exactly. On replies
that were sampled, a match has the probability with which vLLM accepts a greedy draft.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from eagle_train.head.acceptance import Acceptance, play_rounds
from eagle_train.head.network import Head
from eagle_train.ops.attention import Attention, tiled_attention
from eagle_train.ops.loss import chunk_rows
from eagle_train.records import Features
from eagle_train.training.packing import pack
from eagle_train.training.unroll import has_label, unroll

BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Scored:
    key: str
    prompt_tokens: int
    runs: list[int]
    """After each reply token, how many drafts in a row would be right, up to the depth that was scored."""
    first_drafts: list[int]
    agreed: int = 0
    """How many first drafts are the target's top token. Unlike `runs`, that does not depend on the sampling."""

    def rounds(self, k: int) -> list[int]:
        """The drafts accepted in each round."""
        return play_rounds([min(run, k) for run in self.runs])


def total(scores: Iterable[Scored], k: int) -> Acceptance:
    return Acceptance.of((count for scored in scores for count in scored.rounds(k)), k)


def batches(samples: Iterable[Features]) -> Iterator[list[Features]]:
    batch: list[Features] = []
    for sample in samples:
        if len(sample.tokens) - sample.prompt_length < 2:
            continue
        if batch and sum(len(member.tokens) for member in (*batch, sample)) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch


@torch.no_grad()
def score(
    head: Head, samples: Iterable[Features], k: int, kernel: Attention = tiled_attention
) -> list[Scored]:
    """Replies of one token have no rounds, and are left out."""
    device, scores = head.fc.weight.device, []
    for members in batches(samples):
        batch = pack(members, device)
        states = unroll(head, batch, k, kernel).flatten(0, 1)
        rows = [
            head.lm_head(chunk).argmax(-1) for chunk in states.split(chunk_rows(len(head.draft_ids), device))
        ]
        labels = torch.stack([batch.labels.roll(-step) for step in range(k)])
        drafts = head.draft_ids[torch.cat(rows)].view(k, -1)
        runs = ((drafts == labels) & has_label(batch, k)).long().cumprod(0).sum(0)
        agrees = drafts[0] == batch.top_ids[:, 0]
        by_sample = (x.cpu().split(batch.lengths) for x in (runs, drafts[0], agrees))
        prompts = {member.key: member.prompt_length for member in members}
        scores += [
            Scored(key, prompts[key], run.tolist(), first.tolist(), int(agreed.sum()))
            for key, run, first, agreed in zip(batch.keys, *by_sample, strict=True)
        ]
    return scores
