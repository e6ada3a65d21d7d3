"""The arithmetic of an EAGLE-3 head. Training, evaluation and the runtime all run this module.

The target's state at position t and the token at t + 1 enter at position t, and predict the token at t + 2.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from eagle_train.drafts.attention import build_attention
from eagle_train.drafts.base import Head
from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.drafts.mlp import MLP
from eagle_train.ops.chunks import in_chunks
from eagle_train.ops.linear import Linear

CONTEXT_CHUNK = 8192
"""Above this many rows, a one-layer head projects its context in chunks and recomputes them for gradients."""


class Memory(Protocol):
    """One layer's keys and values. The trainer and the runtime differ only in this."""

    def add(self, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, queries: Tensor) -> Tensor: ...


class Layer(nn.Module):
    def __init__(self, spec: Eagle3Spec, first: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps) if first else None
        self.self_attn = build_attention(spec, spec.hidden_size * (2 if first else 1))
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)
        self.norm_before_residual = spec.norm_before_residual

    def prepare(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""
        if self.hidden_norm is None:
            return self.input_layernorm(hidden), hidden
        normed = self.hidden_norm(hidden)
        return torch.cat(
            [self.input_layernorm(embeds), normed], -1
        ), normed if self.norm_before_residual else hidden

    def finish(self, x: Tensor, residual: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        attended = memory.attend(self.self_attn.queries(x, positions))
        residual = residual + self.self_attn.o_proj(attended.flatten(1).to(x.dtype))
        return residual + self.mlp(self.post_attention_layernorm(residual))


class Network(Head):
    spec: Eagle3Spec

    def __init__(self, spec: Eagle3Spec, embedding: Tensor, draft_ids: Tensor) -> None:
        super().__init__(spec, embedding, draft_ids)
        self.input_norm = nn.RMSNorm(spec.aux_width, spec.rms_norm_eps) if spec.norm_before_fc else None
        self.fc_norm = nn.ModuleList(
            nn.RMSNorm(spec.target_hidden_size, spec.rms_norm_eps) for _ in spec.aux_layers if spec.fc_norm
        )
        self.fc = Linear(spec.aux_width, spec.hidden_size, bias=False)
        self.stack = [Layer(spec, first=index == 0) for index in range(spec.num_hidden_layers)]
        self.layers = nn.ModuleList(self.stack)
        self.norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.hidden_size, spec.draft_vocab_size, bias=False)

    def start(
        self, tokens: Tensor, aux: Tensor, positions: Tensor, memories: Sequence[Memory], keep: Tensor
    ) -> Tensor:
        """Step 0 on the target's states. Returns the residual stream of the rows in `keep`.

        In the last layer, the other rows give only their keys and values.
        """
        if len(self.stack) > 1 or len(tokens) <= CONTEXT_CHUNK:
            return self._run(tokens, self._fuse(aux), positions, memories, keep)
        memories[0].add(
            *in_chunks(self._entries, (tokens, aux, positions), list(self.parameters()), CONTEXT_CHUNK)
        )
        x, residual = self.stack[0].prepare(self._embed(tokens[keep]), self._fuse(aux[keep]))
        return self.stack[0].finish(x, residual, positions[keep], memories[0])

    def step(self, tokens: Tensor, hidden: Tensor, positions: Tensor, memories: Sequence[Memory]) -> Tensor:
        """A later step, on the head's own state. Returns the residual stream."""
        return self._run(tokens, hidden, positions, memories, slice(None))

    def outputs(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The output layer's input, and the state for the next step."""
        normed = self.norm(residual)
        return normed, normed if self.spec.norm_output else residual

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].to(self.fc.weight.dtype)

    def _fuse(self, aux: Tensor) -> Tensor:
        aux = aux.to(self.fc.weight.dtype)
        if self.input_norm is not None:
            aux = self.input_norm(aux)
        if self.spec.fc_norm:
            parts = aux.split(self.spec.target_hidden_size, -1)
            aux = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(aux)

    def _entries(self, tokens: Tensor, aux: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        x, _ = self.stack[0].prepare(self._embed(tokens), self._fuse(aux))
        return self.stack[0].self_attn.entries(x, positions)

    def _run(
        self,
        tokens: Tensor,
        hidden: Tensor,
        positions: Tensor,
        memories: Sequence[Memory],
        keep: Tensor | slice,
    ) -> Tensor:
        embeds = self._embed(tokens)
        for layer, memory in zip(self.stack, memories, strict=True):
            x, residual = layer.prepare(embeds, hidden)
            memory.add(*layer.self_attn.entries(x, positions))
            rows = keep if layer is self.stack[-1] else slice(None)
            hidden = layer.finish(x[rows], residual[rows], positions[rows], memory)
        return hidden
