"""What a family's code does, and its config does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    offset_norm: bool = False
    """The final norm multiplies by 1 + weight."""
    tied: bool = False
    """Where the config leaves that out."""
    rotary: float | None = None
    """The share of each attention head that rope turns, where the config leaves that out. 0 is no rope at all."""
    rope_switch: tuple[str, Any] | None = None
    """A key, and the value without which there is no rope."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The usual name of a key, and this family's. An epsilon needs a row, as LayerNorm's has the same names."""
    final_state: bool = True
    """Whether the final norm is one RMS norm of a state that vLLM extracts."""
    unsupported: str = ""
    """What keeps the logits from being rebuilt from the three tensors."""


_EPSILON = {"rms_norm_eps": "layer_norm_epsilon"}
_ROWS = {
    "gemma gemma2 gemma3 vaultgemma": Family(offset_norm=True, tied=True),
    "gemma3n gemma4 gemma4_unified cohere2_moe ernie4_5 granite_docling granite_swa": Family(tied=True),
    "hunyuan_vl minicpm minicpm3 smollm3 youtu": Family(tied=True),
    "recurrent_gemma": Family(offset_norm=True, tied=True, rotary=0.5),
    "qwen3_next qwen3_5 qwen3_5_moe intern_s2_preview interns2_mobius": Family(offset_norm=True, rotary=0.25),
    "minimax_m3 minimax_m3_vl plamo2 plamo3 rnj1 step3p5 step3p7": Family(offset_norm=True),
    "bamba glm glm4 glm4_moe glm4v_moe": Family(rotary=0.5),
    "glm5_next inkling jamba step1 zamba": Family(rotary=0),
    "nemotron_h nemotron_h_puzzle": Family(rotary=0, keys=_EPSILON),
    "granitemoehybrid": Family(rope_switch=("position_embedding_type", "rope")),
    "zamba2": Family(rope_switch=("use_mem_rope", True)),
    "exaone": Family(keys=_EPSILON | {"num_hidden_layers": "num_layers"}),
    "telechat": Family(
        keys=_EPSILON
        | {
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "intermediate_size": "ffn_hidden_size",
        }
    ),
    "lfm2 lfm2_moe lfm3": Family(tied=True, keys={"rms_norm_eps": "norm_eps"}),
    "jetmoe": Family(keys={"head_dim": "kv_channels"}),
    "hyperclovax": Family(keys={"logit_scale": "logits_scaling"}),
    "falcon_h1": Family(keys={"logit_scale": "lm_head_multiplier"}),
    "deepseek_v4 deepseek_v41 hy_v4 k2_horizon": Family(final_state=False),
    "qwen4 qwen4_exp qwen4_moe": Family(unsupported="has no final norm, but mixes several residual streams"),
    "cohere_compass": Family(unsupported="has LayerNorm in place of RMS norms"),
}
_FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}


def family_of(*configs: Mapping[str, Any]) -> Family:
    """By the first model type that is given. Most families need no row."""
    name = next((str(config["model_type"]) for config in configs if config.get("model_type")), "")
    return _FAMILIES.get(name.removesuffix("_text"), Family())
