"""The memory of one micro-batch."""

from eagle_train.drafts.block.blocks import draft_shares
from eagle_train.drafts.block.network import Network
from eagle_train.drafts.packing import BatchShape
from eagle_train.records import Hyperparameters


def step_bytes(head: Network, hyper: Hyperparameters, rows: BatchShape, size: int, on_gpu: bool) -> float:
    spec = head.spec
    slots = rows.live * hyper.anchors * (draft_shares(spec, hyper).sum() + spec.idle_slots)
    return size * spec.hidden_size * (40 * slots * spec.num_hidden_layers + 8 * rows.total)
