"""Check that speculative decoding gives the target's own greedy tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from eagle_train.head.acceptance import Acceptance
from eagle_train.head.network import Head
from eagle_train.records import Finding, Sampling
from eagle_train.runtime.speculate import Drafting, Generation, speculate
from eagle_train.target.model import Stream, TargetModel
from eagle_train.target.tensors import FLOAT32_MARGIN, wrong_tokens

REPLY_TOKENS = 48


def lossless_findings(wrong: Sequence[bool], fix: str) -> list[Finding]:
    message = f"{sum(wrong)} of {len(wrong)} tokens from speculative decoding are not the target's."
    return [Finding("not_lossless", "error", message, fix)] * any(wrong)


def check_lossless(
    target: TargetModel, head: Head, prompts: Sequence[list[int]], k: int
) -> tuple[dict[str, Any], list[Finding]]:
    """The oracle is one plain pass over each finished reply, with no drafts and no rewinding."""
    head = head.to(target.device, target.dtype)
    margin = {"margin": FLOAT32_MARGIN} if target.dtype == torch.float32 else {}
    rounds, wrong = [], []
    for prompt in prompts:
        made = Generation(prompt, Sampling(max_tokens=REPLY_TOKENS))
        speculate(target, head, [made], Drafting(k), lambda reply: reply[-1] in target.spec.stop_ids)
        logits = Stream(target).feed(prompt + made.reply[:-1], logits=len(made.reply)).logits
        wrong += wrong_tokens(logits, made.reply, **margin)
        rounds += made.rounds
    result = {
        "status": "failed" if any(wrong) else "passed",
        "prompts": len(prompts),
        "tokens": len(wrong),
        "acceptance_length": Acceptance.of(rounds, k).length,
    }
    return result, lossless_findings(
        wrong, "Our runtime may not suit this target: check the head with `verify --server`."
    )
