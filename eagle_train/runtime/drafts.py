"""A round's drafts, and the rules by which the target accepts them without changing its output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from eagle_train.errors import EagleTrainError
from eagle_train.ops.sampling import draw, next_distribution, pick
from eagle_train.records import Sampling

Rule = Literal["greedy", "probabilistic"]
"""vLLM's `draft_sample_method`."""


@dataclass(frozen=True)
class Drafts:
    """A tree, of which a chain is the simplest kind. Node 0 is the reply's last token; parents come first."""

    tokens: list[int]
    parents: list[int]
    drawn_from: dict[int, Tensor] = field(default_factory=dict)
    """In a chain that was sampled: the [V] distribution from which each node's child came."""

    def lineage(self) -> Tensor:
        """[nodes, nodes] bool: each node's ancestors and itself."""
        seen = torch.eye(len(self.tokens), dtype=torch.bool)
        for node, parent in enumerate(self.parents[1:], 1):
            seen[node] |= seen[parent]
        return seen


def correct(draft: int, p: Tensor, q: Tensor, generator: torch.Generator) -> int:
    """Turn a draw from q into a draw from p: keep it with chance p / q, else draw from what q falls short of."""
    shortfall = (p - q).clamp(min=0)
    keep = torch.rand((), generator=generator) * q[draft] < p[draft]
    return draft if keep else draw(shortfall if shortfall.any() else p, generator)


def walk(
    drafts: Drafts,
    logits: Tensor,
    sampling: Sampling,
    prompt: Sequence[int],
    reply: Sequence[int],
    generator: torch.Generator,
) -> Iterator[tuple[int, int | None]]:
    """The round's tokens, each with the node that drafted it. The last has none. `logits` is [nodes, V].

    Unless a draft was sampled, each token is simply the target's own choice. So a draft x is accepted with
    probability p(x), as under vLLM's default rule.
    """
    reply = list(reply)
    node: int | None = 0
    while node is not None:
        if not logits[node].logsumexp(-1).isfinite():
            raise EagleTrainError("The target's logits are not finite", "Set target.dtype=float32.")
        children = {drafts.tokens[at]: at for at, parent in enumerate(drafts.parents) if parent == node}
        if node in drafts.drawn_from:
            p = next_distribution(logits[node], sampling, prompt, reply).cpu()
            token = correct(next(iter(children)), p, drafts.drawn_from[node], generator)
        else:
            token = pick(logits[node], sampling, prompt, reply, generator)
        reply.append(token)
        yield token, (node := children.get(token))
