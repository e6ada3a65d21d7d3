"""Small random block drafts, of the sizes in `synthetic.py`. Their norms are random too, or faults would hide."""

from dataclasses import fields

import torch

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.block.spec import DFlashSpec, DSparkSpec
from tests.support.synthetic import SPEC, random_head

_SHARED = {field.name: getattr(SPEC, field.name) for field in fields(HeadSpec)} | {"num_hidden_layers": 2}
DFLASH = DFlashSpec(**_SHARED, block_size=6, mask_token_id=3, sample_from_anchor=False)
DSPARK = DSparkSpec(
    **_SHARED,
    block_size=5,
    mask_token_id=3,
    sample_from_anchor=True,
    markov_rank=6,
    enable_confidence_head=True,
    confidence_head_with_markov=True,
)
MIXED = {"num_hidden_layers": 3, "sliding_window": 17, "sliding_layers": (0, 2), "causal_layers": (0,)}
"""A causal layer with a window, a full one, and a two-way one with a window."""


def random_block_head(spec=DSPARK, dtype=torch.float64, **changes):
    return random_head(spec, dtype, BlockHead, **changes)
