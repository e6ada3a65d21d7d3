"""Random block drafts for the tiny target, as folders."""

import json
from dataclasses import replace

import numpy as np
import torch

from eagle_train.drafts.block.blocks import Blocks
from eagle_train.drafts.block.forward import over
from eagle_train.drafts.config import HeadConfig, design_head
from eagle_train.drafts.folder import OUTPUT, StoredHead, read_head
from eagle_train.drafts.packing import pack
from eagle_train.ops.attention import tiled_attention
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import Features
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support.blocks import random_block_head
from tests.support.heads import AUX, TOKENS

ANCHORS = range(1, 10)
"""Positions in TOKENS, each with room for a block after it."""


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def designed(target, kind, attention=None, **changes):
    rank = 8 if kind == "dspark" else None
    settings = HeadSettings(kind=kind, attention=attention, markov_rank=rank)
    return replace(design_head(settings, read_target(target)), **changes)


def saved(folder, target, kind, layout="flat", **changes):
    """A whole vocabulary has the target's output layer."""
    spec, tensors = designed(target, kind, **changes), read_tensors(read_target(target))
    head = random_block_head(spec, torch.float32)
    weights = head.state_dict() | (
        {OUTPUT: tensors.lm_head} if len(head.draft_ids) == spec.vocab_size else {}
    )
    stored = StoredHead(HeadConfig.for_target(spec, tensors.spec), weights, head.draft_ids)
    stored.borrowing(tensors).write(folder, layout)
    return folder


@torch.no_grad()
def block_outputs(folder, target):
    """[anchors, drafts, Vd] logits of whole blocks on TOKENS and AUX, and then any confidence logit."""
    tensors = read_tensors(read_target(target))
    head = read_head(folder, tensors).build(tensors)
    batch = pack([Features("", TOKENS, 1, (AUX,), TOKENS[1:, None], torch.zeros(19, 1))])
    blocks = Blocks.whole(np.array(ANCHORS) - 1, head.spec.drafts, head.spec.idle_slots, batch.aux.device)
    states = over(head, batch, tiled_attention)(blocks).unflatten(0, (-1, head.spec.drafts))
    previous = TOKENS[torch.tensor(ANCHORS)[:, None] + torch.arange(head.spec.drafts)]
    logits = head.after(previous, head.lm_head(states))
    if head.confidence_head is None:
        return logits
    return torch.cat(
        [logits, head.confidence_head(states, head.markov_head.markov_w1(previous))[..., None]], -1
    )
