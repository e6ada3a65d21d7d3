"""The arithmetic of training."""

from eagle_train.drafts.base import RowFlops
from eagle_train.drafts.block.blocks import draft_shares
from eagle_train.drafts.block.network import Network
from eagle_train.records import Hyperparameters


def row_flops(head: Network, hyper: Hyperparameters) -> RowFlops:
    slots = hyper.anchors * (draft_shares(head.spec, hyper).sum() + head.spec.idle_slots)
    return RowFlops(
        row=6 * head.fc.weight.numel(), live=6 * slots * sum(x.numel() for x in head.layers.parameters())
    )
