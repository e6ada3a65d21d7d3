"""All that defines a head, apart from its weights."""

from dataclasses import dataclass

from eagle_train.head.rope import RopeSpec

NORM_OPTIONS = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"


@dataclass(frozen=True)
class GroupedSpec:
    """Llama-style attention."""

    num_key_value_heads: int
    head_dim: int
    attention_bias: bool = False


@dataclass(frozen=True)
class LatentSpec:
    """DeepSeek's multi-head latent attention (MLA)."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class HeadSpec:
    """Fields carry their names in `config.json`, where they have one."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    attention: GroupedSpec | LatentSpec
    rope: RopeSpec
    max_position_embeddings: int
    vocab_size: int
    draft_vocab_size: int
    target_hidden_size: int
    aux_layers: tuple[int, ...]
    """Ascending. Id i is the target's residual stream after i layers, as vLLM counts."""
    rms_norm_eps: float = 1e-6
    num_hidden_layers: int = 1
    sliding_window: int | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def latent(self) -> bool:
        return isinstance(self.attention, LatentSpec)

    @property
    def aux_width(self) -> int:
        return len(self.aux_layers) * self.target_hidden_size
