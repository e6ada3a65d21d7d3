"""How rows pass through such a head. Training, evaluation and the runtime all run this module.

The target's state at position t and the token at t + 1 enter at position t, and predict the token at t + 2.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from eagle_train.drafts.base import Head
from eagle_train.ops.chunks import in_chunks

CONTEXT_CHUNK = 8192
"""Above this many rows, a one-layer head projects its context in chunks and recomputes them for gradients."""


class Memory(Protocol):
    """One layer's keys and values. The trainer and the runtime differ only in this."""

    def add(self, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, queries: Tensor) -> Tensor: ...


class StepLayer(nn.Module, ABC):
    @abstractmethod
    def prepare(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""

    @abstractmethod
    def entries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, from the attention's input."""

    @abstractmethod
    def finish(self, x: Tensor, residual: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        """The residual stream after the layer."""


class Network(Head):
    stack: Sequence[StepLayer]

    @abstractmethod
    def fuse(self, aux: Tensor) -> Tensor:
        """The first step's state, from the target's."""

    @abstractmethod
    def outputs(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The output layer's input, and the state for the next step."""

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.lm_head.weight.dtype)

    def start(
        self, tokens: Tensor, aux: Tensor, positions: Tensor, memories: Sequence[Memory], keep: Tensor
    ) -> Tensor:
        """Step 0 on the target's states. Returns the residual stream of the rows in `keep`.

        In the last layer, the other rows give only their keys and values.
        """
        if len(self.stack) > 1 or len(tokens) <= CONTEXT_CHUNK:
            return self._run(tokens, self.fuse(aux), positions, memories, keep)
        memories[0].add(
            *in_chunks(self._entries, (tokens, aux, positions), list(self.parameters()), CONTEXT_CHUNK)
        )
        x, residual = self.stack[0].prepare(self.embed(tokens[keep], positions[keep]), self.fuse(aux[keep]))
        return self.stack[0].finish(x, residual, positions[keep], memories[0])

    def step(self, tokens: Tensor, hidden: Tensor, positions: Tensor, memories: Sequence[Memory]) -> Tensor:
        """A later step, on the head's own state. Returns the residual stream."""
        return self._run(tokens, hidden, positions, memories, slice(None))

    def _entries(self, tokens: Tensor, aux: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        x, _ = self.stack[0].prepare(self.embed(tokens, positions), self.fuse(aux))
        return self.stack[0].entries(x, positions)

    def _run(
        self,
        tokens: Tensor,
        hidden: Tensor,
        positions: Tensor,
        memories: Sequence[Memory],
        keep: Tensor | slice,
    ) -> Tensor:
        embeds = self.embed(tokens, positions)
        for layer, memory in zip(self.stack, memories, strict=True):
            x, residual = layer.prepare(embeds, hidden)
            memory.add(*layer.entries(x, positions))
            rows = keep if layer is self.stack[-1] else slice(None)
            hidden = layer.finish(x[rows], residual[rows], positions[rows], memory)
        return hidden
