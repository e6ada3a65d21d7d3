"""Llama's decoder layer in a quarter of the operations, for a CPU.

On the few rows of a round, dispatching transformers' own takes nearly as long as its matrix products.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from eagle_train.ops.linear import for_inference, linear
from eagle_train.progress import log

TOLERANCE = 1e-4


def _joined(*parts: Any) -> Tensor:
    """One matrix, of which the parts' own weights become views."""
    whole = for_inference(torch.cat([part.weight.data for part in parts]))
    for part, rows in zip(parts, whole.split([part.out_features for part in parts]), strict=True):
        part.weight.data = rows
    return whole


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, heads, rows, d] -> [batch, rows, heads * d]."""
    batch, _, rows, width = q.shape
    if rows == 1:
        return scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, width), k, v, mask).reshape(
            batch, 1, -1
        )
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


class _Fused(LlamaDecoderLayer):
    def prepare(self) -> None:
        attention, mlp, config = self.self_attn, self.mlp, self.self_attn.config
        self.sizes = (
            attention.layer_idx,
            config.num_attention_heads,
            config.num_key_value_heads,
            attention.head_dim,
        )
        self.eps, self.signs = (
            config.rms_norm_eps,
            torch.tensor([-1.0, 1.0]).repeat_interleave(attention.head_dim // 2),
        )
        self.norms = self.input_layernorm.weight, self.post_attention_layernorm.weight
        qkv, gate_up = (
            _joined(attention.q_proj, attention.k_proj, attention.v_proj),
            _joined(mlp.gate_proj, mlp.up_proj),
        )
        self.matrices = qkv, attention.o_proj.weight, gate_up, mlp.down_proj.weight

    def forward(
        self, h: Tensor, attention_mask: Tensor | None, position_embeddings: Any, **more: Any
    ) -> Tensor:
        (index, n, m, d), (qkv, out, gate_up, down), (cos, sin) = (
            self.sizes,
            self.matrices,
            position_embeddings,
        )
        x = (
            linear(rms_norm(h, h.shape[-1:], self.norms[0], self.eps), qkv)
            .view(*h.shape[:2], -1, d)
            .transpose(1, 2)
        )
        turning, v = x.split((n + m, m), 1)
        turned = torch.addcmul(turning * cos[:, None], turning.roll(d // 2, -1), (sin * self.signs)[:, None])
        q, k = turned.split((n, m), 1)
        if (cache := more["cache" if "cache" in more else "past_key_values"]) is not None:
            k, v = cache.update(k, v, index)
        h = linear(_attend(q, k, v, attention_mask), out).add_(h)
        gate, up = linear(rms_norm(h, h.shape[-1:], self.norms[1], self.eps), gate_up).chunk(2, -1)
        return linear(silu(gate).mul_(up), down).add_(h)


@torch.no_grad()
def fuse_layers(model: Any) -> None:
    """Where the model is a plain float32 Llama, and only if its logits then stay the same."""
    layers = [module for module in model.modules() if type(module) is LlamaDecoderLayer]
    if not layers or model.dtype != torch.float32 or model.config._attn_implementation != "sdpa":
        return
    if any(name.endswith(".bias") for name, _ in model.named_parameters()):
        return
    tokens = torch.arange(8, 14)[None]
    expected = model(input_ids=tokens).logits
    for layer in layers:
        layer.__class__ = _Fused
        layer.prepare()
    with suppress(TypeError, RuntimeError, AttributeError, KeyError):
        if (model(input_ids=tokens).logits - expected).norm() <= TOLERANCE * expected.norm():
            return
    log.warning("The fused layers do not give this model's logits, so its own are used.")
    for layer in layers:
        layer.__class__ = LlamaDecoderLayer
