"""Speculative decoding: draft, verify, keep what is accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.head.network import Head
from eagle_train.records import Sampling
from eagle_train.runtime.drafter import Drafter
from eagle_train.runtime.drafts import Drafts, Rule, walk
from eagle_train.runtime.verifier import ChainVerifier, TreeVerifier
from eagle_train.target.model import States, Stream, TargetModel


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


class _Speculation:
    def __init__(self, made: Generation, head: Head, context: int, ends: Callable[[list[int]], bool]) -> None:
        self.made, self.ends, self.drafter = made, ends, Drafter(head)
        self.generator = torch.Generator().manual_seed(made.sampling.seed or 0)
        self.limit = min(made.sampling.max_tokens or context, context - len(made.prompt))
        self.done = False
        self.unseen: tuple[Tensor, list[int]]
        """The states that the head has yet to take in, and the token after each."""

    def begin(self, states: States) -> None:
        self.accept(Drafts(self.made.prompt[-1:], [-1]), states)
        self.made.rounds.clear()
        self.unseen = states.aux, self.made.prompt[1:] + self.made.reply

    def draft(self, how: Drafting) -> Drafts:
        depth = min(how.k, self.limit - len(self.made.reply))
        if how.tree:
            return self.drafter.tree(*self.unseen, depth, how.tree)
        temperature = self.made.sampling.temperature if how.rule == "probabilistic" else None
        return self.drafter.chain(*self.unseen, depth, temperature, self.generator)

    def accept(self, drafts: Drafts, states: States) -> list[int]:
        """Extend the reply, and return the nodes that the target's cache should keep."""
        made, path, before = self.made, [0], len(self.made.reply)
        for token, node in walk(
            drafts, states.logits, made.sampling, made.prompt, made.reply, self.generator
        ):
            made.reply.append(token)
            if node is not None:
                path.append(node)
            if len(made.reply) == self.limit or self.ends(made.reply):
                self.done = True
                break
        made.rounds.append(len(path) - 1)
        self.unseen = states.aux[path], made.reply[before:]
        return path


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
    running = {index: _Speculation(made, head, target.spec.context, ends) for index, made in enumerate(batch)}
    streams = [Stream(target) for _ in batch]
    for stream, speculation in zip(streams, running.values(), strict=True):
        speculation.begin(stream.feed(speculation.made.prompt))
    together = target.takes_masks and (how.tree or len(batch) > 1)
    verifier = TreeVerifier(target, streams) if together else ChainVerifier(streams)
    del streams
    after_round()
    while running := {index: each for index, each in running.items() if not each.done}:
        drafts = {index: each.draft(how) for index, each in running.items()}
        states = verifier.check(drafts)
        paths = {index: each.accept(drafts[index], states[index]) for index, each in running.items()}
        verifier.keep({index: path for index, path in paths.items() if not running[index].done})
        after_round()
