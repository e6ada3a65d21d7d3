"""The MTP layer: one of the target's own decoder layers from transformers, behind a projection."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor, nn

from eagle_train.drafts.attention import GroupedAttention, LatentAttention
from eagle_train.drafts.mtp.spec import MtpSpec
from eagle_train.drafts.steps.network import Memory, StepLayer
from eagle_train.errors import HeadError, first_line
from eagle_train.ops import linear
from eagle_train.records import GroupedSpec, LatentSpec

OF_THE_WHOLE_MODEL = (
    "quantization_config",
    "rope_scaling",
    "rope_parameters",
    "layer_types",
    "mlp_layer_types",
)
OF_THE_INDEXERS = "indexer_types", "index_topk_pattern"


def _class(spec: MtpSpec, name: str) -> Any:
    package = spec.family.package
    return getattr(
        import_module(f"transformers.models.{package}.modeling_{package}"), spec.family.classes + name
    )


def norm(spec: MtpSpec) -> nn.Module:
    """Qwen's multiply by 1 + weight."""
    return _class(spec, "RMSNorm")(spec.hidden_size, spec.rms_norm_eps)


def _decoder_layer(spec: MtpSpec) -> Any:
    keys = {key: value for key, value in spec.text.items() if key not in OF_THE_WHOLE_MODEL + OF_THE_INDEXERS}
    keys |= {**spec.family.alone, "num_hidden_layers": 1, "experts_implementation": "grouped_mm"}
    try:
        return _class(spec, "DecoderLayer")(import_module("transformers").AutoConfig.for_model(**keys), 0)
    except Exception as error:  # Its validators raise classes of their own.
        cause = f"transformers cannot build the MTP layer from its config: {first_line(error)}"
        raise HeadError(cause, "Restore config.json.", "unsupported") from error


class TheirGroupedAttention(GroupedAttention):
    """Our split into queries and entries, around the projections and norms of transformers' module."""

    def __init__(self, spec: MtpSpec, shape: GroupedSpec, theirs: nn.Module) -> None:
        super().__init__(spec, shape, spec.hidden_size, normed=False)
        for name, module in theirs.named_children():
            setattr(self, name, module)

    def gated_queries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """In Qwen's projection, each head's query is followed by a gate on its output."""
        queries, gates = self.q_proj(x).unflatten(-1, (self.shapes[0][0], -1)).chunk(2, -1)
        return self.rotary(self.q_norm(queries), positions) * self.scale, gates.sigmoid()


class Layer(StepLayer):
    """transformers' attention wants a dense mask, and a query for every row of a prompt. So ours takes its place."""

    def __init__(self, spec: MtpSpec) -> None:
        super().__init__()
        self.enorm, self.hnorm = norm(spec), norm(spec)
        self.eh_proj = nn.Linear(2 * spec.hidden_size, spec.hidden_size, bias=False)
        self.mtp_block: Any = _decoder_layer(spec)
        self.mtp_block.self_attn = (
            # Its inner norms take the config's epsilon, as in vLLM. transformers fixes theirs.
            LatentAttention(spec, spec.attention, spec.hidden_size)
            if isinstance(spec.attention, LatentSpec)
            else TheirGroupedAttention(spec, spec.attention, self.mtp_block.self_attn)
        )
        self.gated = spec.family.qwen
        linear.use_in(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The router's bias moves, but is never cast: the experts' biases differ by less than bfloat16 can tell."""
        buffers = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, before in buffers.items():
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, before.to(self.get_buffer(name).device))
        return self

    def prepare(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        residual = self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(hidden)], -1))
        return self.mtp_block.input_layernorm(residual), residual

    def entries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.mtp_block.self_attn.entries(x, positions)

    def finish(self, x: Tensor, residual: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        block, attention = self.mtp_block, self.mtp_block.self_attn
        if self.gated:
            queries, gates = attention.gated_queries(x, positions)
            attended = memory.attend(queries).to(x.dtype) * gates
        else:
            attended = memory.attend(attention.queries(x, positions)).to(x.dtype)
        residual = residual + attention.o_proj(attended.flatten(1))
        return residual + block.mlp(block.post_attention_layernorm(residual)[None])[0]
