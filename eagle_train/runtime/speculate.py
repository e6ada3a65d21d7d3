"""Chain speculative decoding.

Every token is chosen from the target's own logits, and a draft counts only if it equals that choice. So the
output is the target's, and a draft x is accepted with probability p(x), as under vLLM's default rule.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from eagle_train.head.network import Head
from eagle_train.ops.sampling import pick
from eagle_train.records import Sampling
from eagle_train.runtime.drafter import Drafter
from eagle_train.target.model import Stream, TargetModel


@dataclass(frozen=True)
class Generation:
    reply: list[int]
    rounds: list[int]
    """The drafts accepted in each round."""


@torch.no_grad()
def speculate(
    target: TargetModel,
    head: Head,
    prompt: list[int],
    sampling: Sampling,
    k: int,
    ends: Callable[[list[int]], bool],
) -> Generation:
    """`ends` says whether a reply is complete. It also ends at `sampling.max_tokens`, and with the context."""
    stream, drafter = Stream(target), Drafter(head)
    generator = torch.Generator().manual_seed(sampling.seed or 0)
    room = target.spec.context - len(prompt)
    limit = min(sampling.max_tokens or room, room)

    states = stream.feed(prompt)
    reply = [pick(states.logits[-1], sampling, prompt, [], generator)]
    aux, following = states.aux, prompt[1:] + reply
    rounds = []
    while len(reply) < limit and not ends(reply):
        drafts = drafter.draft(aux, following, min(k, limit - len(reply)))
        stream.mark()
        states = stream.feed([reply[-1], *drafts], logits=len(drafts) + 1)
        before, accepted = len(reply), 0
        for logits, draft in zip(states.logits, [*drafts, None], strict=True):
            reply.append(pick(logits, sampling, prompt, reply, generator))
            accepted += reply[-1] == draft
            if reply[-1] != draft or len(reply) == limit or ends(reply):
                break
        rounds.append(accepted)
        aux, following = states.aux[: len(reply) - before], reply[before:]
        stream.rewind(len(prompt) + len(reply) - 1)
    return Generation(reply, rounds)
