"""The flat `config.json`: z-lab's for DFlash, DeepSpec's for DSpark, and Kimi-K3's for DSpark with MLA."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts.block import layers
from eagle_train.drafts.block.spec import BlockSpec, DFlashSpec, DSparkSpec
from eagle_train.drafts.block.unsupported import refuse_other_arithmetic
from eagle_train.drafts.layouts import NEW_HEAD, SIZES, flat_keys, refusal, section
from eagle_train.errors import InputError
from eagle_train.ops.rope import read_rope
from eagle_train.records import GroupedSpec
from eagle_train.target.spec import positive, read_latent

DFLASH, DSPARK, LATENT = "DFlashDraftModel", "Qwen3DSparkModel", "K3DSparkModel"
CLASSES = {
    ("dflash", "qwen3"): [DFLASH],
    ("dspark", "qwen3"): [DSPARK, "DSparkDraftModel"],
    ("dspark", "k3_dspark"): [LATENT],
}
"""By kind and `model_type`. Other names stand for other layers."""
CONFIDENCE = "enable_confidence_head", "confidence_head_with_markov"
BONUS = "dspark_bonus_anchor"
UNSAID_BLOCK = {"dflash": 16, "dspark": 7}
"""SGLang's, since vLLM sizes a block from k."""


def write_config(spec: BlockSpec) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": [LATENT if spec.latent else DSPARK if isinstance(spec, DSparkSpec) else DFLASH],
        "model_type": "k3_dspark" if spec.latent else "qwen3",
        **flat_keys(spec),
        **layers.write_windows(spec),
        # Early releases of vLLM forget to add 1 to `target_layer_ids`. All read this key first.
        layers.AUX_KEY: list(spec.aux_layers),
        "block_size": spec.block_size,
    }
    if spec.rope.partial_rotary_factor != 1:
        config["partial_rotary_factor"] = spec.rope.partial_rotary_factor
    own = {"mask_token_id": spec.mask_token_id, "target_layer_ids": [at - 1 for at in spec.aux_layers]}
    nested: dict[str, Any] = {}
    if spec.causal_layers != spec.sliding_layers:
        # SGLang reads only the first, and early releases of vLLM only the second.
        config["is_causal"] = nested["causal"] = bool(spec.causal_layers)
    if isinstance(spec, DFlashSpec):
        nested |= own | {"block_size": spec.block_size, "sample_from_anchor": spec.sample_from_anchor}
        return config | {"dflash_config": nested}
    config |= own | {key: getattr(spec, key) for key in ("sample_from_anchor", "markov_rank", *CONFIDENCE)}
    config["markov_head_type"] = "vanilla"
    if spec.latent:
        return config | {"num_target_layers": len(spec.aux_layers), "dflash_config": nested}
    # vLLM 0.25 and 0.26 read the slots from this key, and size `fc` from this section.
    return config | {BONUS: not spec.sample_from_anchor, "dflash_config": nested | own}


def _is_latent(kind: str, config: Mapping[str, Any], where: str) -> bool:
    model_type = config.get("model_type")
    known = CLASSES.get((kind, str(model_type)), [])
    names = config.get("architectures") or known
    if not isinstance(names, list) or not names or names[0] not in known:
        raise refusal(f"the architectures {names} with model_type={model_type}", where)
    return LATENT in known


def _qwen3_parts(config: Mapping[str, Any], heads: int, where: str) -> dict[str, Any]:
    keys = positive({"num_key_value_heads": 32, **config}, "num_key_value_heads", where, heads)
    width, rope = positive(config, "head_dim", where, 128), read_rope(config, where, 10000.0, NEW_HEAD)
    if config.get("kv_lora_rank"):
        raise refusal(f"MLA in another class than {LATENT}", where)
    return {
        "attention": GroupedSpec(keys, width, bool(config.get("attention_bias"))),
        "rope": rope,
        "max_position_embeddings": positive(config, "max_position_embeddings", where, 32768),
    }


def _latent_parts(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    attention, tokens = read_latent(config, where), config["vocab_size"]
    lacked = {
        "MLA without q_lora_rank": not attention.q_lora_rank,
        "MLA with a reduced vocabulary": config.get("draft_vocab_size") not in (None, tokens),
        "MLA with a sliding window": layers.SLIDING in str(config.get("layer_types")),
        "MLA with attention_bias": config.get("attention_bias"),
        f"MLA with {BONUS}": config.get(BONUS),
        "rope_interleave=false": config.get("rope_interleave") is False,
    }
    if other := next((name for name, used in lacked.items() if used), None):
        raise refusal(other, where)
    return {
        "attention": attention,
        "rope": read_rope(config, where, 50000.0, NEW_HEAD).for_latent_attention(where, NEW_HEAD),
        "max_position_embeddings": positive(config, "max_position_embeddings", where, 4096),
    }


def _mask_token(config: Mapping[str, Any], where: str) -> int:
    given = (
        config["dflash_config"].get("mask_token_id"),
        *map(config.get, ("mask_token_id", "dspark_noise_token_id")),
    )
    token = next((each for each in given if each is not None), None)
    if type(token) is not int or not 0 <= token < config["vocab_size"]:
        raise InputError(f"{where} has no mask_token_id within its vocabulary", "Correct config.json.")
    return token


def _switch(config: Mapping[str, Any], key: str, default: bool, where: str) -> bool:
    if type(value := config.get(key, default)) is not bool:
        raise InputError(f"{where}: {key} is neither true nor false", "Correct config.json.")
    return value


def _own_parts(kind: str, config: Mapping[str, Any], where: str) -> dict[str, Any]:
    """SpecForge keeps DSpark's keys in DFlash's section."""
    if kind == "dspark":
        keys = {**config["dflash_config"], **config}
        return {
            "sample_from_anchor": _switch(keys, "sample_from_anchor", not config.get(BONUS), where),
            "markov_rank": positive(keys, "markov_rank", where),
            **{key: _switch(keys, key, False, where) for key in CONFIDENCE},
        }
    keys = {**config, **config["dflash_config"]}
    if other := next((key for key in ("markov_rank", "shift_label") if keys.get(key)), None):
        raise refusal(f"{other} in a DFlash draft", where)
    return {"sample_from_anchor": _switch(keys, "sample_from_anchor", False, where)}


def read_config(spec_class: type[BlockSpec], config: Mapping[str, Any], where: str) -> BlockSpec:
    """Absent keys take the values that vLLM gives them."""
    kind = spec_class.kind
    latent = _is_latent(kind, config, where)
    refuse_other_arithmetic(config, where)
    config = {**config, "dflash_config": section(config, "dflash_config", where)}
    sizes = {key: positive(config, key, where) for key in SIZES}
    block = positive(config, "block_size", where, config.get("dspark_block_size") or UNSAID_BLOCK[kind])
    eps = config.get("rms_norm_eps", 1e-6)
    if type(eps) not in (int, float) or not 0 <= eps < 1:
        raise InputError(f"{where} has no usable rms_norm_eps", "Correct config.json.")
    parts: dict[str, Any] = {
        **sizes,
        **(
            _latent_parts(config, where)
            if latent
            else _qwen3_parts(config, sizes["num_attention_heads"], where)
        ),
        **layers.read_windows(config, where),
        **_own_parts(kind, config, where),
    }
    spec = spec_class(
        draft_vocab_size=positive(config, "draft_vocab_size", where, sizes["vocab_size"]),
        target_hidden_size=positive(config, "target_hidden_size", where, sizes["hidden_size"]),
        aux_layers=layers.read_aux_layers(config, where),
        rms_norm_eps=eps,
        block_size=positive(config["dflash_config"], "block_size", where, block),
        mask_token_id=_mask_token(config, where),
        **parts,
    )
    if not spec.drafts:
        raise InputError(f"{where}: a block_size of 1 gives no draft", "Correct config.json.")
    if spec.sliding_window and spec.sliding_window < spec.shortest_window:
        raise refusal(f"a sliding_window of only {spec.sliding_window}", where)
    if latent and spec.hidden_size != spec.target_hidden_size:
        raise refusal("MLA at another width than the target's", where)
    return spec
