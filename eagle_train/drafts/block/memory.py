"""The memory of one micro-batch. The tests hold this arithmetic against the step itself, on meta tensors."""

import torch

from eagle_train.drafts.base import NORM_BYTES
from eagle_train.drafts.block.blocks import anchor_count, draft_shares
from eagle_train.drafts.block.forward import CONTEXT_CHUNK, most_slots_kept
from eagle_train.drafts.block.network import Network
from eagle_train.drafts.packing import BatchShape
from eagle_train.ops.flex import padded_width
from eagle_train.ops.loss import chunk_rows
from eagle_train.records import Hyperparameters, LatentSpec


def _layer_bytes(head: Network, slots: float, rows: int, size: int, on_gpu: bool) -> list[float]:
    """What one layer keeps for its gradients, and the most that its own passes add to that."""
    spec, shapes, norm = head.spec, head.spec.attention_shapes, NORM_BYTES + size
    queries, keys, values = (heads * each for heads, each in shapes)
    heads, outputs = shapes[0][0], shapes[0][0] * shapes[2][1]
    padded = [size * count * padded_width(each) if on_gpu else 4 * count * each for count, each in shapes]
    query_norm, key_norm = NORM_BYTES * queries, NORM_BYTES * keys
    if isinstance(shape := spec.attention, LatentSpec):
        query_norm, key_norm = norm * (shape.q_lora_rank or 0), norm * shape.kv_lora_rank

    own, mlp = queries + keys + values, size * spec.intermediate_size
    slot = 2 * norm * spec.hidden_size + 4 * mlp + query_norm + key_norm + padded[0]
    slot += (size + (size if on_gpu else 4)) * outputs
    # Within its block, attention is in float32.
    kept = slots * (slot + 4 * (own + 2 * heads * spec.block_size))
    entries = rows * (padded[1] + padded[2])
    return [
        kept + entries + rows * key_norm,
        max(entries, 2 * slots * mlp, slots * 4 * (own + outputs)),
    ]


def _bytes(head: Network, hyper: Hyperparameters, blocks: float, rows: int, size: int, on_gpu: bool) -> float:
    """At the worst of the loss, the backward pass's two ends, and the context's recomputation."""
    spec, drafts = head.spec, blocks * float(draft_shares(head.spec, hyper).sum())
    width, layers, slots = spec.hidden_size, spec.num_hidden_layers, drafts + blocks * spec.idle_slots
    layer, passing = _layer_bytes(head, slots, rows, size, on_gpu)
    fusing = (NORM_BYTES + size) * width + size * spec.aux_width * (size != 2)
    long = rows > CONTEXT_CHUNK
    again = long or slots > most_slots_kept(spec)
    context = rows * (size * width if long else fusing)
    kept = context + layers * (slots * size * width if again else layer)

    output = spec.draft_vocab_size * (width * (not hyper.freeze_output) + spec.markov_rank)
    logits = spec.draft_vocab_size * min(
        drafts, chunk_rows(spec.draft_vocab_size, torch.device("cuda" if on_gpu else "cpu"))
    )
    loss = slots * NORM_BYTES * width + 3 * size * drafts * width + 4 * output
    loss += max(
        18 * logits + size * output, (4 + size) * output, 18 * drafts * width * bool(hyper.state_loss)
    )

    stack = size * sum(weight.numel() for weight in head.layers.parameters())
    gradients = size * (output + spec.vocab_size * spec.markov_rank) + 2 * rows * size * width
    first = kept + layer * again + passing + stack / layers
    last = context + layer + passing + stack
    chunk = min(rows, CONTEXT_CHUNK) * 3 * fusing + (4 * long + 2 * size) * head.fc.weight.numel()
    return max(kept + loss, gradients + max(first, last, stack + chunk))


def step_bytes(head: Network, hyper: Hyperparameters, rows: BatchShape, size: int, on_gpu: bool) -> float:
    """A smaller batch may take more, as it keeps what a larger one computes again."""
    spec = head.spec
    blocks = anchor_count(rows.live, hyper) if rows.alone else rows.live * hyper.anchors
    fewer = min(blocks, most_slots_kept(spec) // (draft_shares(spec, hyper).sum() + spec.idle_slots))
    return max(
        _bytes(head, hyper, blocks, rows.total, size, on_gpu),
        _bytes(head, hyper, fewer, min(rows.total, CONTEXT_CHUNK), size, on_gpu),
    )
