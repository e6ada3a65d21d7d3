"""The weights from which a new block draft starts."""

from collections.abc import Iterable

import torch
from torch import Tensor

from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.start import random_weights
from eagle_train.records import Features, Hyperparameters
from eagle_train.target.tensors import TargetTensors

MARKOV_ROWS = "markov_head.markov_w1.weight"


def new_weights(
    spec: BlockSpec,
    target: TargetTensors,
    draft_ids: Tensor,
    hyper: Hyperparameters,
    samples: Iterable[Features],
) -> dict[str, Tensor]:
    weights = random_weights(BlockHead.on_meta(spec), target, draft_ids, hyper.seed)
    if spec.markov_rank:
        weights[MARKOV_ROWS] = torch.zeros_like(weights[MARKOV_ROWS])
    return weights
