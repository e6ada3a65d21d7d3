"""Check that the runtime, with an exported head, gives the target's own greedy tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from eagle_train.head.acceptance import Acceptance
from eagle_train.head.network import Head
from eagle_train.records import Finding, Sampling
from eagle_train.runtime.speculate import speculate
from eagle_train.target.model import Stream, TargetModel

MARGINS = {torch.float32: 0.001, torch.bfloat16: 0.5}
"""A token is wrong if its logit is this far below the top one. Closer ones are ties that rounding can flip."""
REPLY_TOKENS = 48


def check_lossless(
    target: TargetModel, head: Head, prompts: Sequence[list[int]], k: int
) -> tuple[dict[str, Any], list[Finding]]:
    """The oracle is one plain pass over each finished reply, with no drafts and no rewinding."""
    head = head.to(target.device, target.dtype)
    rounds, tokens, wrong = [], 0, 0
    for prompt in prompts:
        sampling = Sampling(max_tokens=REPLY_TOKENS)
        made = speculate(target, head, prompt, sampling, k, lambda reply: reply[-1] in target.spec.stop_ids)
        logits = Stream(target).feed(prompt + made.reply[:-1], logits=len(made.reply)).logits.float()
        shortfall = logits.amax(-1) - logits[range(len(made.reply)), made.reply]
        wrong += int((~(shortfall <= MARGINS[target.dtype])).sum())
        tokens += len(made.reply)
        rounds += made.rounds
    result = {
        "status": "failed" if wrong else "passed",
        "prompts": len(prompts),
        "tokens": tokens,
        "acceptance_length": Acceptance.of(rounds, k).length,
    }
    message = f"{wrong} of {tokens} tokens from speculative decoding are not the target's."
    fix = "The runtime cannot rewind this target's cache. Check the head with `verify --server`."
    return result, [Finding("not_lossless", "error", message, fix)] * bool(wrong)
