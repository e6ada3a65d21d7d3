"""The attention kinds. Each turns a layer's input into queries, keys and values; a Memory does the rest."""

import torch
from torch import Tensor, nn

from eagle_train.drafts.base import HeadSpec
from eagle_train.ops.linear import Linear
from eagle_train.ops.rope import Rotary
from eagle_train.records import GroupedSpec, LatentSpec


class GroupedAttention(nn.Module):
    def __init__(self, spec: HeadSpec, shape: GroupedSpec, width: int, *, normed: bool) -> None:
        """With `normed`, each head's queries and keys pass a norm, as in Qwen3."""
        super().__init__()
        n, m, d = spec.num_attention_heads, shape.num_key_value_heads, shape.head_dim
        self.q_proj = Linear(width, n * d, bias=shape.attention_bias)
        self.k_proj = Linear(width, m * d, bias=shape.attention_bias)
        self.v_proj = Linear(width, m * d, bias=shape.attention_bias)
        self.o_proj = Linear(n * d, spec.hidden_size, bias=shape.attention_bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(d, spec.rms_norm_eps) if normed else nn.Identity() for _ in "qk"
        )
        self.rotary = Rotary(spec.rope, d, latent=False)
        self.scale = d**-0.5
        self.shapes = spec.attention_shapes

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotary(self.q_norm(self.q_proj(x).unflatten(-1, self.shapes[0])), positions) * self.scale

    def entries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.rotary(self.k_norm(self.k_proj(x).unflatten(-1, self.shapes[1])), positions)
        return keys, self.v_proj(x).unflatten(-1, self.shapes[2])


class LatentAttention(nn.Module):
    def __init__(self, spec: HeadSpec, shape: LatentSpec, width: int) -> None:
        super().__init__()
        n, plain, turned = spec.num_attention_heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
        if shape.q_lora_rank is None:
            self.q_proj = Linear(width, n * (plain + turned), bias=False)
        else:
            self.q_a_proj = Linear(width, shape.q_lora_rank, bias=False)
            self.q_a_layernorm = nn.RMSNorm(shape.q_lora_rank, spec.rms_norm_eps)
            self.q_b_proj = Linear(shape.q_lora_rank, n * (plain + turned), bias=False)
        self.kv_a_proj_with_mqa = Linear(width, shape.kv_lora_rank + turned, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(shape.kv_lora_rank, spec.rms_norm_eps)
        self.kv_b_proj = Linear(shape.kv_lora_rank, n * (plain + shape.v_head_dim), bias=False)
        self.o_proj = Linear(n * shape.v_head_dim, spec.hidden_size, bias=False)
        self.rotary = Rotary(spec.rope, turned, latent=True)
        self.scale = (plain + turned) ** -0.5 * spec.rope.magnitude(spec.rope.mscale_all_dim) ** 2
        self.shapes = spec.attention_shapes
        self.shape = shape

    def queries(self, x: Tensor, positions: Tensor) -> Tensor:
        direct = self.shape.q_lora_rank is None
        q = self.q_proj(x) if direct else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        plain, turned = q.unflatten(-1, self.shapes[0]).tensor_split([self.shape.qk_nope_head_dim], -1)
        return torch.cat([plain, self.rotary(turned, positions)], -1) * self.scale

    def entries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        n = self.shapes[0][0]
        latent, turned = self.kv_a_proj_with_mqa(x).tensor_split([self.shape.kv_lora_rank], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (n, -1))
        plain, values = expanded.tensor_split([self.shape.qk_nope_head_dim], -1)
        return torch.cat([plain, self.rotary(turned[:, None], positions).expand(-1, n, -1)], -1), values


def entry_weights(attention: GroupedAttention | LatentAttention) -> int:
    """How many make keys and values."""
    names = "k_proj", "v_proj", "kv_"
    return sum(weight.numel() for name, weight in attention.named_parameters() if name.startswith(names))


def build_attention(
    spec: HeadSpec, width: int, *, normed: bool = False
) -> GroupedAttention | LatentAttention:
    if isinstance(spec.attention, LatentSpec):
        return LatentAttention(spec, spec.attention, width)
    return GroupedAttention(spec, spec.attention, width, normed=normed)
