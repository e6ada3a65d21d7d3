"""Check that speculative decoding gives the target's own greedy tokens."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch

from eagle_train.acceptance import Acceptance
from eagle_train.drafts.folder import StoredHead
from eagle_train.errors import InputError
from eagle_train.recipe.model import Recipe
from eagle_train.records import Finding, Sampling
from eagle_train.runtime.speculate import Drafting, Generation, speculate
from eagle_train.target.model import CachedSequence, LoadFailed, TargetModel
from eagle_train.target.tensors import FLOAT32_MARGIN, ROUNDING_MARGIN, TargetTensors, wrong_tokens

PROMPTS, REPLY_TOKENS = 3, 48


def lossless_findings(wrong: Sequence[bool], fix: str) -> list[Finding]:
    message = f"{sum(wrong)} of {len(wrong)} tokens from speculative decoding are not the target's."
    return [Finding("not_lossless", "error", message, fix)] * any(wrong)


def not_run(reason: str) -> dict[str, Any]:
    return {"status": "not run", "reason": reason}


def check_lossless(
    recipe: Recipe, tensors: TargetTensors, stored: StoredHead, prompts: Iterable[list[int]]
) -> tuple[dict[str, Any], list[Finding]]:
    """On the first few prompts, with the target in this process. The oracle is one plain pass over each finished
    reply, with no drafts and no rewinding."""
    try:
        if not (prompts := list(islice(prompts, PROMPTS))):
            raise InputError("None of the requests can be used", "Give other traffic.")
        target = TargetModel(tensors.spec, recipe.target, stored.config.spec.aux_layers)
    except InputError as error:
        message = f"Lossless generation was not checked. {error.cause}."
        severity: Any = "error" if isinstance(error, LoadFailed) else "info"
        return not_run(error.cause), [Finding("not_run", severity, message, "Pass --server.")]
    head, k = stored.build(tensors).to(target.device, target.dtype), recipe.eval.k
    margin = FLOAT32_MARGIN if target.dtype == torch.float32 else ROUNDING_MARGIN
    rounds, wrong = [], []
    for prompt in prompts:
        made = Generation(prompt, Sampling(max_tokens=REPLY_TOKENS))
        speculate(target, head, [made], Drafting(k), lambda reply: reply[-1] in target.spec.stop_ids)
        logits = CachedSequence(target).feed(prompt + made.reply[:-1], logits=len(made.reply)).logits
        wrong += wrong_tokens(logits, made.reply, margin)
        rounds += made.rounds
    result = {
        "status": "failed" if any(wrong) else "passed",
        "prompts": len(prompts),
        "tokens": len(wrong),
        "acceptance_length": Acceptance.of(rounds, k).length,
    }
    fix = "Our runtime may not suit this target: check the head with `verify --server`."
    return result, lossless_findings(wrong, fix)
