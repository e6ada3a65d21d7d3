"""The arithmetic of a block draft. Training, evaluation and the runtime all run this module.

The target's states at the positions before the anchor are the context. It gives each layer keys and values, and
passes no layer itself. Only the block's slots do, and they see the context and each other.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from eagle_train.drafts.attention import build_attention
from eagle_train.drafts.base import Head
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.mlp import MLP
from eagle_train.ops.chunks import recomputed
from eagle_train.ops.linear import Linear

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From the slots' queries, keys and values, one layer's attention. The trainer and the runtime differ only in this."""
ALL = slice(None)


class Layer(nn.Module):
    def __init__(self, spec: BlockSpec, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = build_attention(spec, spec.hidden_size, normed=True)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)
        self.window, self.causal = spec.window_of(index), index in spec.causal_layers

    def sees(self, distances: Tensor) -> Tensor:
        """Whether a slot sees what lies so many positions before it."""
        seen = distances >= 0 if self.causal else torch.ones_like(distances, dtype=torch.bool)
        return seen & (distances < self.window) if self.window else seen

    def forward(self, hidden: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | slice) -> Tensor:
        """All slots give keys and values. Only the `wanted` ask, and come out."""
        x = self.input_layernorm(hidden)
        queries = self.self_attn.queries(x[wanted], positions[wanted])
        attended = attend(queries, *self.self_attn.entries(x, positions))
        hidden = hidden[wanted] + self.self_attn.o_proj(attended.flatten(1).to(x.dtype))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class MarkovHead(nn.Module):
    """It adds to a draft's logits what the token before it says."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(spec.vocab_size, spec.markov_rank)
        self.markov_w2 = Linear(spec.markov_rank, spec.draft_vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """The logit of a draft's being accepted, if those before it are. An engine may verify fewer drafts by it."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.with_markov = spec.confidence_head_with_markov
        self.proj = nn.Linear(spec.hidden_size + spec.markov_rank * self.with_markov, 1)

    def forward(self, states: Tensor, markov_rows: Tensor) -> Tensor:
        return self.proj(torch.cat([states, markov_rows], -1) if self.with_markov else states).squeeze(-1)


class Network(Head):
    spec: BlockSpec

    def __init__(self, spec: BlockSpec, embedding: Tensor, draft_ids: Tensor) -> None:
        super().__init__(spec, embedding, draft_ids)
        self.mask_embedding = nn.Parameter(torch.zeros(spec.hidden_size)) if spec.own_mask else None
        self.fc = Linear(spec.aux_width, spec.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.stack = [Layer(spec, index) for index in range(spec.num_hidden_layers)]
        self.layers = nn.ModuleList(self.stack)
        self.norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.hidden_size, spec.draft_vocab_size, bias=False)
        self.markov_head = MarkovHead(spec) if spec.markov_rank else None
        self.confidence_head = ConfidenceHead(spec) if spec.enable_confidence_head else None

    def inner(self) -> dict[str, nn.Parameter]:
        small_heads = "markov_head.", "confidence_head."
        return {name: weight for name, weight in super().inner().items() if not name.startswith(small_heads)}

    def context(self, aux: Tensor) -> Tensor:
        """[N, H]. Each layer's `self_attn.entries` takes it as it is."""
        return self.hidden_norm(self.fc(aux.to(self.fc.weight.dtype)))

    def states(
        self,
        anchors: Tensor,
        slots: Tensor,
        positions: Tensor,
        attends: Sequence[Attend],
        again: bool = False,
        wanted: Tensor | slice = ALL,
    ) -> Tensor:
        """The output layer's input for the `wanted` slots, from each slot's anchor, place in its block and position.

        With `again`, a layer keeps only its input, and is computed again for the gradients.
        """
        tokens = anchors.masked_fill(slots > 0, self.spec.mask_token_id)
        hidden = self.embedding[tokens].to(self.fc.weight.dtype)
        if self.mask_embedding is not None:
            hidden = torch.where(tokens[:, None] == self.spec.mask_token_id, self.mask_embedding, hidden)
        for layer, attend in zip(self.stack, attends, strict=True):
            run = recomputed(layer) if again else layer
            hidden = run(hidden, positions, attend, wanted if layer is self.stack[-1] else ALL)
        return self.norm(hidden)

    def after(self, previous: Tensor, logits: Tensor) -> Tensor:
        """A slot's logits, once the token before its draft is known."""
        markov = self.markov_head
        return logits if markov is None else logits + markov.markov_w2(markov.markov_w1(previous))
