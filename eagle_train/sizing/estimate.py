"""What a run will take: disk, memory and steps."""

import math

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.packing import BatchShape
from eagle_train.recipe.model import Recipe
from eagle_train.records import Hyperparameters
from eagle_train.run import copying
from eagle_train.sizing import memory
from eagle_train.sizing.workload import Workload
from eagle_train.store.eight_bit import BLOCK
from eagle_train.target.spec import TargetSpec
from eagle_train.training.defaults import MOST_BRANCHES, enough_tokens, hyperparameters_for, made_up
from eagle_train.training.sharing import CONTEXT_ROW_COST

BYTES_AN_ID, BYTES_A_REQUEST = 6, 500
"""In the journal and the store together. A shared prefix has its ids once."""
SCARCE_AND_AMPLE = 0, 10**12
"""Tokens in an epoch. Where the traffic is not known, the defaults for either may need the more memory."""


def aux_bytes(recipe: Recipe, spec: HeadSpec) -> int:
    """Of one stored token."""
    width = spec.aux_width
    return width + 2 * width // math.gcd(width, BLOCK) if recipe.store.dtype == "int8" else 2 * width


def _teacher_bytes(spec: HeadSpec) -> int:
    """Of a reply's token: the final state, the top token with its log-probability, and the normaliser."""
    return 2 * spec.target_hidden_size + 12


def data_bytes(recipe: Recipe, workload: Workload, spec: HeadSpec, stored: int = 0) -> int:
    """What the store and the journal gain, where the store has `stored` bytes already."""
    rows = workload.distinct_prompt_tokens + workload.reply_tokens - workload.requests
    ids = BYTES_AN_ID * (rows + workload.requests) + BYTES_A_REQUEST * workload.requests
    states = aux_bytes(recipe, spec) * rows + _teacher_bytes(spec) * workload.reply_tokens
    return int(min(states, recipe.store.half_cap - stored)) + ids


def reply_token_bytes(recipe: Recipe, spec: HeadSpec) -> int:
    return aux_bytes(recipe, spec) + _teacher_bytes(spec) + BYTES_AN_ID


def _made_up_share(recipe: Recipe, spec: HeadSpec, tokens: float, may_quote: bool) -> float:
    if recipe.traffic.keep_replies is True:
        return 0
    outcomes = False, may_quote and copying.allowed(recipe)
    return max(sum(made_up(recipe, spec, tokens, quotes=quotes)) for quotes in outcomes)


def branch_tokens(recipe: Recipe, spec: HeadSpec, workload: Workload) -> int:
    """With copying tasks. At most, for replies of the workload's lengths."""
    tokens = int(workload.examples.supervised.sum())
    return round(_made_up_share(recipe, spec, tokens, workload.may_quote) * (tokens + len(workload.examples)))


def task_tokens(recipe: Recipe, spec: HeadSpec, workload: Workload) -> int:
    """Of `branch_tokens`, those that the target will at most have to read, and not to write."""
    written = branch_tokens(recipe.changed(train={"copying": 0}), spec, workload)
    return branch_tokens(recipe, spec, workload) - written


def most_branch_tokens(recipe: Recipe, spec: HeadSpec, workload: Workload) -> int:
    """Where the replies may be shorter than their limits, and the traffic so scarcer than it looks."""
    shorter = min(int(workload.examples.supervised.sum()), enough_tokens(spec) / (1 + MOST_BRANCHES))
    return max(
        branch_tokens(recipe, spec, workload), round(_made_up_share(recipe, spec, shorter, True) * shorter)
    )


def incumbent_bytes(recipe: Recipe, workload: Workload | None, further: HeadSpec) -> tuple[int, int]:
    """For a token of the test split, and for all of it. `further` has the layers that only the incumbent reads."""
    if not further.aux_layers or recipe.store.max_gb is not None:
        return 0, 0
    if not (workload and workload.requests):
        return aux_bytes(recipe, further), 0
    tested = (1 - len(workload.examples) / workload.requests) / 2
    return aux_bytes(recipe, further), round(tested * data_bytes(recipe, workload, further))


def weights_bytes(recipe: Recipe, spec: HeadSpec, target: TargetSpec) -> int:
    """The target's tensors, the first and the exported head, the best checkpoint and the recent ones."""
    total, trained, optimizer = memory.parameter_counts(spec, hyperparameters_for(recipe, spec, 0))
    tensors = 2 * target.vocab_size * target.hidden_size * (1 if target.tied else 2)
    return tensors + (2 + 2) * total + 4 * (trained + optimizer * recipe.compute.keep_checkpoints)


def hyperparameters(recipe: Recipe, spec: HeadSpec, workload: Workload) -> Hyperparameters:
    tokens = workload.epoch_tokens + branch_tokens(recipe, spec, workload)
    return hyperparameters_for(recipe, spec, tokens, growth=max(tokens / max(workload.epoch_tokens, 1), 1))


def steps(recipe: Recipe, spec: HeadSpec, workload: Workload) -> tuple[int, int]:
    """The run's steps, and the supervised tokens in each."""
    tokens, hyper = (
        workload.epoch_tokens + branch_tokens(recipe, spec, workload),
        hyperparameters(recipe, spec, workload),
    )
    # A step is filled until it passes its size, so by half a reply more.
    size = hyper.batch_tokens + workload.reply_tokens // max(2 * workload.requests, 1)
    return math.ceil(hyper.epochs * tokens / size), size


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
    shapes = BatchShape(live, live + context), BatchShape(longest, longest + context, alone=True)
    amounts = [workload.epoch_tokens] if workload else SCARCE_AND_AMPLE
    methods = [hyperparameters_for(recipe, spec, tokens) for tokens in amounts]
    return max(
        memory.peak_bytes(recipe, spec, hyper, rows, ranks, on_gpu) for hyper in methods for rows in shapes
    )
