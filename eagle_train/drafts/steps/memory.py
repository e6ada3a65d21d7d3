"""The memory of one micro-batch. The tests hold this arithmetic against the step itself, on meta tensors."""

from dataclasses import dataclass

import torch

from eagle_train.drafts.base import NORM_BYTES
from eagle_train.drafts.packing import BatchShape
from eagle_train.drafts.steps.network import CONTEXT_CHUNK, Network
from eagle_train.ops.flex import fused_attention, padded_width
from eagle_train.ops.loss import chunk_rows
from eagle_train.records import Hyperparameters, LatentSpec


@dataclass(frozen=True)
class RowBytes:
    """What one row keeps for gradients, apart from the attention's own."""

    fusing: float
    entering: float
    """Up to a layer's attention."""
    finishing: float
    """After it."""


def step_bytes(
    head: Network,
    own: RowBytes,
    projection: int,
    hyper: Hyperparameters,
    rows: BatchShape,
    size: int,
    on_gpu: bool,
) -> float:
    """What one micro-batch adds, at the worst of the loss, the backward pass and the context's recomputation.

    `projection` counts the weights through which the target's states enter.
    """
    spec = head.spec
    width, steps, layers = spec.hidden_size, hyper.unroll, spec.num_hidden_layers
    shapes = spec.attention_shapes
    queries, keys, values = (heads * each for heads, each in shapes)
    outputs = shapes[0][0] * shapes[2][1]
    padded = [size * heads * padded_width(each) if on_gpu else 4 * heads * each for heads, each in shapes]
    latent = spec.attention if isinstance(spec.attention, LatentSpec) else None
    compressed = (latent.q_lora_rank or 0) + latent.kv_lora_rank if latent else 0

    # What is kept for gradients, for one row.
    entering = own.entering + (NORM_BYTES + size) * compressed
    layer = own.finishing + padded[0] + 2 * size * outputs
    chain = (steps - 1) * (4 * queries + steps * 2 * keys + size * values)
    live_row = layers * (steps * (entering + layer) + chain) + steps * (NORM_BYTES + size) * width
    chunked = layers == 1 and rows.total > CONTEXT_CHUNK
    context = rows.total * (padded[1] + padded[2])
    kept = rows.live * live_row + layers * context
    if chunked:
        kept += rows.live * own.fusing
    else:
        kept += (rows.total - rows.live) * (
            layers * entering + (layers - 1) * layer
        ) + rows.total * own.fusing

    output = head.lm_head.weight.numel() * (not hyper.freeze_output)
    trained = sum(weight.numel() for weight in head.trained(hyper).values())
    logits = steps * spec.draft_vocab_size
    logits *= min(rows.live, chunk_rows(logits, torch.device("cuda" if on_gpu else "cpu")))
    states = steps * rows.live * width
    loss = 2 * size * states + max(14 * logits + (4 + size) * output, 18 * states * bool(hyper.state_loss))
    # The context's gradient, one step's part of it, and their sum. The kernel takes a long context in spans.
    span = min(rows.total, fused_attention.most_elements * size // padded[1]) if on_gpu else rows.total
    backward = size * trained + 4 * output + context + span * (2 * padded[1] + padded[2])
    recomputed = size * trained + context + CONTEXT_CHUNK * (own.fusing + entering) + (4 + size) * projection
    return max(kept + max(loss, backward), recomputed * chunked)
