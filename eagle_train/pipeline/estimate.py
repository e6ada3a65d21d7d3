"""What a run will take: tokens, disk, memory and steps."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

from eagle_train.errors import InputError
from eagle_train.head.network import CONTEXT_CHUNK, outline
from eagle_train.head.spec import HeadSpec
from eagle_train.ops.loss import chunk_rows
from eagle_train.recipe.model import Recipe
from eagle_train.records import Request, Skip, common_prefix
from eagle_train.store.eight_bit import BLOCK
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tokenizer import TemplateError, Tokenizer
from eagle_train.teacher.jobs import Job, Planner, Renderer
from eagle_train.training.engine import compute_dtype
from eagle_train.training.method import method_for
from eagle_train.training.schedule import CONTEXT_ROW_COST

MEASURED_REQUESTS, MEASURED_TOKENS = 2000, 2_000_000
"""Prompts are tokenized up to either of these counts, and the rest are taken to be like them."""
CHARACTERS_A_TOKEN = 4
PROCESS_BYTES = 0.6e9
"""Python, torch and their scratch space; or on a GPU, the CUDA context."""


class _Rough:
    """Stands in where the target's tokenizer cannot be loaded."""

    stop_ids: frozenset[int] = frozenset()

    def chat(
        self, messages: list[dict[str, object]], tools: object, switches: object, *, prompt: bool = True
    ) -> list[int]:
        return self.encode(repr(tools or "") + "".join(repr(list(message.values())) for message in messages))

    def encode(self, text: str) -> list[int]:
        return list(text.encode()[::CHARACTERS_A_TOKEN])


def _renderer(recipe: Recipe, target: TargetSpec) -> Renderer:
    try:
        tokenizer = Tokenizer(target, recipe.target.trust_remote_code)
        with suppress(TemplateError):
            tokenizer.chat([{"role": "user", "content": ""}], None, {})
        return tokenizer
    except InputError:
        return _Rough()


@dataclass(frozen=True)
class Workload:
    requests: int
    training_share: float
    prompt_tokens: int
    distinct_prompt_tokens: int
    """With each shared prefix counted once."""
    longest_prompt: int
    reply_tokens: int


def measure_workload(
    requests: Iterable[Request], recipe: Recipe, target: TargetSpec, reply_length: float
) -> Workload:
    """`reply_length` is the mean to assume, where a request's own limit is not lower."""
    planner = cache(lambda: Planner(_renderer(recipe, target), recipe.generate, target, target.context))
    prompts: list[list[int]] = []
    count = training = measured = tokens = 0
    replies = 0.0
    for request in requests:
        count, training = count + 1, training + (request.split == "train")
        if measured < MEASURED_REQUESTS and tokens < MEASURED_TOKENS:
            measured += 1
            if not isinstance(job := planner().plan(request), Skip):
                prompts.append(job.prompt)
                tokens += len(job.prompt)
                replies += min(reply_length, job.max_tokens) if isinstance(job, Job) else len(job.reply)
    prompts.sort()
    shared = sum(common_prefix(a, b) for a, b in pairwise(map(torch.tensor, prompts)))
    scale = count / max(measured, 1)
    longest = max(map(len, prompts), default=0)
    return Workload(
        count,
        training / max(count, 1),
        round(tokens * scale),
        round((tokens - shared) * scale),
        longest,
        round(replies * scale),
    )


def _parameters(spec: HeadSpec) -> tuple[int, int]:
    """All of them, and those of the output layer."""
    head = outline(spec)
    return sum(p.numel() for p in head.parameters()), head.lm_head.weight.numel()


def _trained(recipe: Recipe, spec: HeadSpec) -> tuple[int, int]:
    """As `_parameters`, without what is frozen."""
    total, output = _parameters(spec)
    return (total - output, 0) if method_for(recipe, spec, 0).freeze_output else (total, output)


def _optimizer_floats(recipe: Recipe, spec: HeadSpec) -> int:
    """Master weights and moments."""
    total, output = _trained(recipe, spec)
    return 3 * total if recipe.train.optimizer == "adamw" else 2 * total + output


def aux_bytes(recipe: Recipe, spec: HeadSpec) -> int:
    """Of one stored token."""
    width = spec.aux_width
    return width + 2 * width // math.gcd(width, BLOCK) if recipe.store.dtype == "int8" else 2 * width


def data_bytes(recipe: Recipe, workload: Workload, spec: HeadSpec, stored: int = 0) -> int:
    """What the store and the journal gain, where the store has `stored` bytes already."""
    rows = workload.distinct_prompt_tokens + workload.reply_tokens - workload.requests
    ids = 9 * (workload.prompt_tokens + workload.reply_tokens) + 1000 * workload.requests
    states = aux_bytes(recipe, spec) * rows + (2 * spec.target_hidden_size + 12) * workload.reply_tokens
    return int(min(states, recipe.store.half_cap - stored)) + ids


def weights_bytes(recipe: Recipe, spec: HeadSpec, target: TargetSpec) -> int:
    """The target's tensors, the first and the exported head, the best checkpoint and the recent ones."""
    total, _ = _parameters(spec)
    tensors = 2 * target.vocab_size * target.hidden_size * (1 if target.tied else 2)
    floats = _trained(recipe, spec)[0] + _optimizer_floats(recipe, spec) * recipe.compute.keep_checkpoints
    return tensors + (2 + 2) * total + 4 * floats


def steps(recipe: Recipe, spec: HeadSpec, workload: Workload) -> tuple[int, int]:
    """The run's steps, and the supervised tokens in each."""
    epoch = (workload.reply_tokens - workload.requests) * workload.training_share
    method = method_for(recipe, spec, epoch)
    # A step is filled until it passes its size, so by half a reply more.
    size = method.batch_tokens + workload.reply_tokens // max(2 * workload.requests, 1)
    return math.ceil(method.epochs * epoch / size), size


def memory_bytes(recipe: Recipe, spec: HeadSpec, workload: Workload | None, ranks: int, on_gpu: bool) -> int:
    """One rank's peak while training, on its GPU or else in main memory."""
    compute, (total, output) = recipe.compute, _parameters(spec)
    size, width = compute_dtype(compute, on_gpu).itemsize, spec.hidden_size
    trained, trained_output = _trained(recipe, spec)
    gradients = 4 * trained / (1 if compute.zero_stage == 1 else ranks)
    optimizer = 0 if on_gpu and compute.offload_optimizer else 4 * _optimizer_floats(recipe, spec) / ranks
    frozen = size * (spec.vocab_size * width + output)

    live = context = compute.micro_batch_tokens
    if workload:
        live = min(live, steps(recipe, spec, workload)[1] // ranks + 1)
        prompts = workload.distinct_prompt_tokens / max(workload.reply_tokens, 1)
        live = min(live, math.ceil(compute.micro_batch_tokens / (1 + CONTEXT_ROW_COST * prompts)))
        context = workload.longest_prompt + round(live * prompts)
    queries, keys, values = (heads * each for heads, each in outline(spec).stack[0].self_attn.shapes)
    step_row = spec.num_hidden_layers * (
        size * (16 * width + 4 * spec.intermediate_size) + 4 * (5 * queries + 2 * keys + 2 * values)
    )
    state_loss_row = 3 * 4 * width if method_for(recipe, spec, 0).state_loss else 0
    context_row = size * (4 * spec.aux_width + 10 * width) + (step_row if spec.num_hidden_layers > 1 else 0)
    rows = live + context
    projected = min(rows, CONTEXT_CHUNK + live) if spec.num_hidden_layers == 1 else rows
    activations = (
        live * recipe.train.unroll * (step_row + state_loss_row)
        + projected * context_row
        + rows * (4 * spec.aux_width + 12 * (keys + values))
    )
    per_row = recipe.train.unroll * spec.draft_vocab_size
    logits = (
        16 * per_row * min(live, chunk_rows(per_row, torch.device("cuda" if on_gpu else "cpu")))
        + 8 * trained_output
    )
    return round(PROCESS_BYTES + size * total + gradients + optimizer + frozen + activations + logits)
