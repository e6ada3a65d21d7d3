"""Speculative decoding: draft, verify, and keep what the target accepts, without changing its output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from eagle_train.drafts.base import Drafts, Head
from eagle_train.errors import EagleTrainError, InputError
from eagle_train.ops.sampling import draw, next_distribution, pick
from eagle_train.records import Sampling
from eagle_train.runtime.verifier import ChainVerifier, TreeVerifier
from eagle_train.target.model import CachedSequence, TargetModel

Rule = Literal["greedy", "probabilistic"]
"""vLLM's `draft_sample_method`."""


@dataclass(frozen=True)
class Drafting:
    k: int
    """The depth of a round's drafts."""
    tree: int | None = None
    """The drafts in a round's tree. None for a chain."""
    rule: Rule = "greedy"


@dataclass
class Generation:
    prompt: list[int]
    sampling: Sampling
    reply: list[int] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)
    """The drafts accepted in each round."""


@torch.no_grad()
def speculate(
    target: TargetModel,
    head: Head,
    batch: Sequence[Generation],
    how: Drafting,
    ends: Callable[[list[int]], bool],
    after_round: Callable[[], None] = lambda: None,
) -> None:
    """Fill in the batch's replies. Each stops where `ends` says, at its token limit, or with the context."""
    if how.tree and not target.takes_masks:
        raise InputError("This target's layers cannot verify a tree in one pass", "Leave out --tree.")
    context = target.spec.context
    limits = [min(made.sampling.max_tokens or context, context - len(made.prompt)) for made in batch]
    generators = [torch.Generator().manual_seed(made.sampling.seed or 0) for made in batch]
    drafters = [head.drafter(how.k) for _ in batch]

    def done(at: int) -> bool:
        return len(batch[at].reply) == limits[at] or ends(batch[at].reply)

    # The prefill gives each reply its first token. `unseen` has the states that the head has yet to take in,
    # and the token that follows each.
    sequences, unseen = [CachedSequence(target) for _ in batch], {}
    for at, made in enumerate(batch):
        states = sequences[at].feed(made.prompt)
        made.reply += [
            token for token, _ in walk(Drafts([made.prompt[-1]], [-1]), states.logits, made, generators[at])
        ]
        unseen[at] = states.aux, made.prompt[1:] + made.reply
    together = target.takes_masks and (how.tree or len(batch) > 1)
    verifier = TreeVerifier(target, sequences) if together else ChainVerifier(sequences)
    del sequences, states  # Or a long prompt's states would stay on the GPU to the end.
    after_round()

    while running := [at for at in range(len(batch)) if not done(at)]:
        # The head drafts,
        drafts = {}
        for at in running:
            depth = min(how.k, limits[at] - len(batch[at].reply))
            temperature = batch[at].sampling.temperature if how.rule == "probabilistic" else None
            if how.tree:
                drafts[at] = drafters[at].tree(*unseen[at], depth, how.tree)
            else:
                drafts[at] = drafters[at].chain(*unseen[at], depth, temperature, generators[at])
        # the target checks all the drafts in one pass,
        checked, paths = verifier.check(drafts), {}
        # and each reply gets those that it accepts, and then one token of its own.
        for at in running:
            made, path, before = batch[at], [0], len(batch[at].reply)
            for token, node in walk(drafts[at], checked[at].logits, made, generators[at]):
                made.reply.append(token)
                path += [node] if node else []
                if done(at):
                    break
            else:
                paths[at] = path
            made.rounds.append(len(path) - 1)
            unseen[at] = checked[at].aux[path], made.reply[before:]
        verifier.keep(paths)
        after_round()


def correct(draft: int, p: Tensor, q: Tensor, generator: torch.Generator) -> int:
    """Turn a draw from q into a draw from p: keep it with chance p / q, else draw from what q falls short of."""
    shortfall = (p - q).clamp(min=0)
    keep = torch.rand((), generator=generator) * q[draft] < p[draft]
    return draft if keep else draw(shortfall if shortfall.any() else p, generator)


def walk(
    drafts: Drafts, logits: Tensor, made: Generation, generator: torch.Generator
) -> Iterator[tuple[int, int | None]]:
    """The round's tokens, each with the node that drafted it. The last has none. `logits` is [nodes, V].

    Unless a draft was sampled, each token is simply the target's own choice. So a draft x is accepted with
    probability p(x), as under vLLM's default rule.
    """
    sampling, prompt, reply = made.sampling, made.prompt, list(made.reply)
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
