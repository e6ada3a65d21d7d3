"""The arithmetic of an EAGLE-3 head, and its costs."""

import torch
from torch import Tensor, nn

from eagle_train.drafts.attention import build_attention, entry_weights
from eagle_train.drafts.base import NORM_BYTES, RowFlops
from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.drafts.mlp import MLP
from eagle_train.drafts.packing import BatchShape
from eagle_train.drafts.steps.flops import row_flops, weights_in
from eagle_train.drafts.steps.head import StepHead
from eagle_train.drafts.steps.memory import RowBytes, step_bytes
from eagle_train.drafts.steps.network import Memory, StepLayer
from eagle_train.ops.linear import Linear
from eagle_train.records import Hyperparameters


class Layer(StepLayer):
    def __init__(self, spec: Eagle3Spec, first: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps) if first else None
        self.self_attn = build_attention(spec, spec.hidden_size * (2 if first else 1))
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)
        self.norm_before_residual = spec.norm_before_residual

    def prepare(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self.hidden_norm is None:
            return self.input_layernorm(hidden), hidden
        normed = self.hidden_norm(hidden)
        return torch.cat(
            [self.input_layernorm(embeds), normed], -1
        ), normed if self.norm_before_residual else hidden

    def entries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.self_attn.entries(x, positions)

    def finish(self, x: Tensor, residual: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        attended = memory.attend(self.self_attn.queries(x, positions))
        residual = residual + self.self_attn.o_proj(attended.flatten(1).to(x.dtype))
        return residual + self.mlp(self.post_attention_layernorm(residual))


class Eagle3Head(StepHead):
    spec: Eagle3Spec
    stack: list[Layer]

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

    def outputs(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(residual)
        return normed, normed if self.spec.norm_output else residual

    def fuse(self, aux: Tensor) -> Tensor:
        aux = aux.to(self.fc.weight.dtype)
        if self.input_norm is not None:
            aux = self.input_norm(aux)
        if self.spec.fc_norm:
            parts = aux.split(self.spec.target_hidden_size, -1)
            aux = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(aux)

    def weights_read(self, k: int) -> int:
        return k * (weights_in(self) - weights_in(self.fc))

    def step_bytes(self, hyper: Hyperparameters, shape: BatchShape, size: int, on_gpu: bool) -> float:
        spec = self.spec
        own = RowBytes(
            fusing=(size + NORM_BYTES * (spec.fc_norm + spec.norm_before_fc)) * spec.aux_width,
            entering=(2 * NORM_BYTES + 2 * size) * spec.hidden_size,
            finishing=(NORM_BYTES + size) * spec.hidden_size + 4 * size * spec.intermediate_size,
        )
        return step_bytes(self, own, weights_in(self.fc), hyper, shape, size, on_gpu)

    def row_flops(self, hyper: Hyperparameters) -> RowFlops:
        *lower, last = self.stack
        every_row = weights_in(self.fc) + sum(map(weights_in, lower)) + entry_weights(last.self_attn)
        return row_flops(self, hyper, every_row, hyper.unroll * weights_in(self.layers) + weights_in(self.fc))
