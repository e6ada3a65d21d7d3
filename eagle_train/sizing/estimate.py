"""What a run will take: tokens, disk, memory and steps."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.packing import BatchShape
from eagle_train.errors import InputError
from eagle_train.recipe.model import Recipe
from eagle_train.records import Hyperparameters, Request, Skip, common_prefix
from eagle_train.sizing import memory
from eagle_train.store.eight_bit import BLOCK
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tokenizer import TemplateError, Tokenizer
from eagle_train.teacher.jobs import Job, JobMaker, Renderer
from eagle_train.training.defaults import hyperparameters_for
from eagle_train.training.sharing import CONTEXT_ROW_COST

MEASURED_REQUESTS, MEASURED_TOKENS = 2000, 2_000_000
"""Prompts are tokenized up to either of these counts, and the rest are taken to be like them."""
CHARACTERS_A_TOKEN = 4


class _Rough:
    """Stands in where the target's tokenizer cannot be loaded."""

    stop_ids: frozenset[int] = frozenset()

    def chat(
        self, messages: list[dict[str, object]], tools: object, switches: object, *, prompt: bool = True
    ) -> list[int]:
        return self.encode(repr(tools or "") + "".join(repr(list(message.values())) for message in messages))

    def encode(self, text: str, special: bool = False) -> list[int]:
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
    longest_reply: int = 0
    """That the limits allow."""

    @property
    def epoch_tokens(self) -> float:
        return (self.reply_tokens - self.requests) * self.training_share


def measure_workload(
    requests: Iterable[Request], recipe: Recipe, target: TargetSpec, reply_length: float
) -> Workload:
    """`reply_length` is the mean to assume, where a request's own limit is not lower."""
    jobs = cache(lambda: JobMaker(_renderer(recipe, target), recipe.generate, target, target.context))
    prompts: list[list[int]] = []
    count = training = measured = tokens = longest_reply = 0
    replies = 0.0
    for request in requests:
        count, training = count + 1, training + (request.split == "train")
        if measured < MEASURED_REQUESTS and tokens < MEASURED_TOKENS:
            measured += 1
            if not isinstance(job := jobs().plan(request), Skip):
                prompts.append(job.prompt)
                tokens += len(job.prompt)
                limit = job.max_tokens if isinstance(job, Job) else len(job.reply)
                replies += min(reply_length, limit) if isinstance(job, Job) else limit
                longest_reply = max(longest_reply, limit)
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
        longest_reply,
    )


def _hyperparameters(recipe: Recipe, spec: HeadSpec, workload: Workload | None) -> Hyperparameters:
    """Traffic that is not known is taken to be scarce, which needs the most memory."""
    return hyperparameters_for(recipe, spec, workload.epoch_tokens if workload else 0)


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
    total, trained, optimizer = memory.parameter_counts(spec, _hyperparameters(recipe, spec, None))
    tensors = 2 * target.vocab_size * target.hidden_size * (1 if target.tied else 2)
    return tensors + (2 + 2) * total + 4 * (trained + optimizer * recipe.compute.keep_checkpoints)


def steps(recipe: Recipe, spec: HeadSpec, workload: Workload) -> tuple[int, int]:
    """The run's steps, and the supervised tokens in each."""
    hyper = _hyperparameters(recipe, spec, workload)
    # A step is filled until it passes its size, so by half a reply more.
    size = hyper.batch_tokens + workload.reply_tokens // max(2 * workload.requests, 1)
    return math.ceil(hyper.epochs * workload.epoch_tokens / size), size


def memory_bytes(recipe: Recipe, spec: HeadSpec, workload: Workload | None, ranks: int, on_gpu: bool) -> int:
    """One rank's peak while training. A reply that is longer than a micro-batch goes alone, and whole."""
    live = context = recipe.compute.micro_batch_tokens
    longest = min(recipe.generate.max_tokens, spec.max_position_embeddings)
    if workload:
        prompts = workload.distinct_prompt_tokens / max(workload.reply_tokens, 1)
        live = min(
            steps(recipe, spec, workload)[1] // ranks + 1, math.ceil(live / (1 + CONTEXT_ROW_COST * prompts))
        )
        context, longest = workload.longest_prompt + round(live * prompts), workload.longest_reply
    rows = BatchShape(live=max(live, longest), total=max(live, longest) + context)
    return memory.peak_bytes(recipe, spec, _hyperparameters(recipe, spec, workload), rows, ranks, on_gpu)
