"""One rank's peak memory in training. The tests hold this arithmetic against the step itself, on meta tensors."""

from dataclasses import dataclass

import torch

from eagle_train.head.network import CONTEXT_CHUNK, outline
from eagle_train.head.spec import HeadSpec, LatentSpec
from eagle_train.ops.flex import fused_attention, padded_width
from eagle_train.ops.loss import chunk_rows
from eagle_train.pipeline.states import BATCHES_AHEAD
from eagle_train.recipe.model import Recipe
from eagle_train.training.engine import compute_dtype
from eagle_train.training.method import Method
from eagle_train.training.zero_config import BUCKET

PROCESS_BYTES = 0.6e9
"""Python, torch and their scratch space; or on a GPU, the CUDA context."""
NORM_BYTES = 8
"""What a norm keeps of each value for its gradient: its input and its output, in float32."""


@dataclass(frozen=True)
class Rows:
    """Of the largest micro-batch."""

    live: int
    total: int


def parameter_counts(spec: HeadSpec, method: Method) -> tuple[int, int, int]:
    """All the parameters, those that are trained, and the optimizer's master weights and moments."""
    head = outline(spec)
    total, output = sum(p.numel() for p in head.parameters()), head.lm_head.weight.numel()
    trained = total - output * method.freeze_output
    return (
        total,
        trained,
        2 * trained + (trained if method.optimizer == "adamw" else trained - total + output),
    )


def _step_peak(spec: HeadSpec, method: Method, rows: Rows, size: int, on_gpu: bool) -> float:
    """What one micro-batch adds, at the worst of the loss, the backward pass and the context's recomputation."""
    head, width, steps, layers = outline(spec), spec.hidden_size, method.unroll, spec.num_hidden_layers
    shapes = head.stack[0].self_attn.shapes
    queries, keys, values = (heads * each for heads, each in shapes)
    outputs = shapes[0][0] * shapes[2][1]
    padded = [size * heads * padded_width(each) if on_gpu else 4 * heads * each for heads, each in shapes]
    latent = spec.attention if isinstance(spec.attention, LatentSpec) else None
    compressed = (latent.q_lora_rank or 0) + latent.kv_lora_rank if latent else 0

    # What is kept for gradients, for one row.
    entering = (2 * NORM_BYTES + 2 * size) * width + (NORM_BYTES + size) * compressed
    layer = (NORM_BYTES + size) * width + 4 * size * spec.intermediate_size + padded[0] + 2 * size * outputs
    chain = (steps - 1) * (4 * queries + steps * 2 * keys + size * values)
    live_row = layers * (steps * (entering + layer) + chain) + steps * (NORM_BYTES + size) * width
    fusing = (size + NORM_BYTES * (spec.fc_norm + spec.norm_before_fc)) * spec.aux_width
    chunked = layers == 1 and rows.total > CONTEXT_CHUNK
    context = rows.total * (padded[1] + padded[2])
    kept = rows.live * live_row + layers * context
    if chunked:
        kept += rows.live * fusing
    else:
        kept += (rows.total - rows.live) * (layers * entering + (layers - 1) * layer) + rows.total * fusing

    trained = parameter_counts(spec, method)[1]
    output = head.lm_head.weight.numel() * (not method.freeze_output)
    logits = steps * spec.draft_vocab_size
    logits *= min(rows.live, chunk_rows(logits, torch.device("cuda" if on_gpu else "cpu")))
    states = steps * rows.live * width
    loss = 2 * size * states + max(14 * logits + (4 + size) * output, 18 * states * bool(method.state_loss))
    # The context's gradient, one step's part of it, and their sum. The kernel takes a long context in spans.
    span = min(rows.total, fused_attention.most_elements * size // padded[1]) if on_gpu else rows.total
    backward = size * trained + 4 * output + context + span * (2 * padded[1] + padded[2])
    recomputed = (
        size * trained + context + CONTEXT_CHUNK * (fusing + entering) + (4 + size) * head.fc.weight.numel()
    )
    return max(kept + max(loss, backward), recomputed * chunked)


def peak_bytes(recipe: Recipe, spec: HeadSpec, method: Method, rows: Rows, ranks: int, on_gpu: bool) -> int:
    """On its GPU, or else in main memory."""
    compute, size = recipe.compute, compute_dtype(recipe.compute, on_gpu).itemsize
    total, trained, optimizer = parameter_counts(spec, method)
    streams, width = recipe.store.max_gb is not None, spec.target_hidden_size
    # A rank that streams keeps the target's whole output layer, for samples that come without a normaliser.
    frozen = spec.vocab_size * (spec.hidden_size + width * streams) + spec.draft_vocab_size * width
    held = size * (total + frozen) + 4 * trained / (1 if compute.zero_stage == 1 else ranks)
    held += 0 if on_gpu and compute.offload_optimizer else 4 * optimizer / ranks
    held += (1 + (BATCHES_AHEAD if streams else 1)) * 2 * (rows.total * spec.aux_width + rows.live * width)

    largest = max(p.numel() for name, p in outline(spec).named_parameters() if name != "lm_head.weight")
    if not method.freeze_output:
        largest = max(largest, spec.draft_vocab_size * spec.hidden_size)
    step = _step_peak(spec, method, rows, size, on_gpu)
    update = 16 * largest
    if ranks > 1 or compute.zero_stage:
        # Ranks reduce in float32: ZeRO 1 all at once, and 2 by bucket or matrix.
        reduced = 4 * trained if compute.zero_stage == 1 else 14 * largest + size * BUCKET * on_gpu
        update = max(update, size * trained + reduced)
    return round(PROCESS_BYTES + held + max(step, update))
