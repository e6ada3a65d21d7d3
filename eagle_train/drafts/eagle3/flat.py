"""The flat `config.json`, which vLLM and SGLang both load."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts.eagle3 import aux_ids
from eagle_train.drafts.eagle3.spec import NORM_OPTIONS, Eagle3Spec
from eagle_train.drafts.layouts import NEW_HEAD, SIZES, flat_keys, refusal, section
from eagle_train.ops.rope import read_rope
from eagle_train.records import GroupedSpec, LatentSpec
from eagle_train.target.spec import TargetSpec, positive, read_latent

LLAMA_STYLE = "LlamaForCausalLMEagle3"
LATENT = "Eagle3DeepseekV2ForCausalLM"
ONLY_AS = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
"""Keys that other trainers write, with the one value that this head computes."""


def write_config(spec: Eagle3Spec, target_architecture: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": [LATENT if spec.latent else LLAMA_STYLE],
        # vLLM would turn a deepseek_v3 draft into an MTP model.
        "model_type": "kimi_k2" if spec.latent else "llama",
        **flat_keys(spec),
        **{option: getattr(spec, option) for option in NORM_OPTIONS},
        "num_aux_hidden_states": len(spec.aux_layers),
        aux_ids.KEY: list(spec.aux_layers),
        "eagle_config": {
            aux_ids.KEY: aux_ids.nested_ids(spec.aux_layers, target_architecture),
            "use_aux_hidden_state": True,
        },
    }
    if spec.rope.partial_rotary_factor != 1:
        config["partial_rotary_factor"] = spec.rope.partial_rotary_factor
    if spec.sliding_window:
        config |= {
            "sliding_window": spec.sliding_window,
            "layer_types": ["sliding_attention"] * spec.num_hidden_layers,
        }
    return config


def _refuse_other_arithmetic(config: Mapping[str, Any], where: str) -> None:
    other = [f"{key}={config[key]}" for key, value in ONLY_AS.items() if config.get(key, value) != value]
    if config.get("model_type") == "qwen3":
        other.append("Qwen3's query and key norms")
    if config.get("kv_lora_rank"):
        other += [key for key in ("index_topk", "norm_before_fc") if config.get(key)]
        other += ["rope_interleave=false, which only SGLang obeys"] * (config.get("rope_interleave") is False)
        other += ["mla_use_nope, which vLLM ignores: it would apply rope"] * bool(config.get("mla_use_nope"))
    if len(set(config.get("layer_types") or [])) > 1:
        other.append("a sliding window on only some layers")
    if other:
        raise refusal(other[0], where)


def read_config(config: Mapping[str, Any], target: TargetSpec | None, where: str) -> Eagle3Spec:
    """Absent keys take the values that vLLM gives them."""
    nested = section(config, "eagle_config", where)
    config = {**config, **{key: nested[key] for key in (*ONLY_AS, "norm_before_fc") if key in nested}}
    _refuse_other_arithmetic(config, where)
    sizes = {key: positive(config, key, where) for key in SIZES}
    heads, rope = sizes["num_attention_heads"], read_rope(config, where, default_theta=10000.0, fix=NEW_HEAD)
    attention: GroupedSpec | LatentSpec
    if config.get("kv_lora_rank"):
        attention, rope = read_latent(config, where), rope.for_latent_attention(where, NEW_HEAD)
    else:
        attention = GroupedSpec(
            positive(config, "num_key_value_heads", where, heads),
            positive(config, "head_dim", where, sizes["hidden_size"] // heads),
            bool(config.get("attention_bias")),
        )
    sliding = "sliding_attention" in (config.get("layer_types") or [])
    return Eagle3Spec(
        attention=attention,
        rope=rope,
        max_position_embeddings=positive(config, "max_position_embeddings", where, rope.reach or 2048),
        draft_vocab_size=positive(config, "draft_vocab_size", where, sizes["vocab_size"]),
        target_hidden_size=positive(config, "target_hidden_size", where, sizes["hidden_size"]),
        aux_layers=aux_ids.read_aux_layers(config, target, where),
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        sliding_window=positive(config, "sliding_window", where) if sliding else None,
        **sizes,  # type: ignore[arg-type]
        **{option: bool(config.get(option)) for option in NORM_OPTIONS},
    )
