"""The speculators layout's `config.json`, to and from the flat one."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts.block import flat, layers
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.block.unsupported import refuse_other_arithmetic
from eagle_train.drafts.layouts import refusal, section, speculators_keys
from eagle_train.errors import InputError
from eagle_train.target.spec import positive

INNER, AUX_KEY, TWO_WAY = (
    "transformer_layer_config",
    "aux_hidden_state_layer_ids",
    "sliding_window_non_causal",
)
SHARED_KEYS = "draft_vocab_size", "target_hidden_size", "block_size", "mask_token_id", "sample_from_anchor"
DSPARK_KEYS = "markov_rank", "markov_head_type", *flat.CONFIDENCE
CLASSES = {"dflash": flat.DFLASH, "dspark": "DSparkDraftModel"}


def _two_way(config: Mapping[str, Any]) -> bool:
    return bool(config.get(TWO_WAY, config["speculators_model_type"] == "dflash"))


def to_flat(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The head that the package trained. Absent keys take the values that vLLM gives them."""
    kind, inner = config["speculators_model_type"], section(config, INNER, where)
    if kind not in list(CLASSES):
        raise refusal(f"speculators_model_type={kind}", where)
    refuse_other_arithmetic(config, where)
    outer = {key: config[key] for key in (*SHARED_KEYS, *DSPARK_KEYS) if config.get(key) is not None}
    unsaid = {"block_size": 8, "sample_from_anchor": False, "num_key_value_heads": None}
    if not inner.get("head_dim"):
        width, heads = (positive(inner, key, where) for key in ("hidden_size", "num_attention_heads"))
        outer["head_dim"] = width // heads
    # Whatever its decoder is called, the package builds Qwen3's layers, and so does vLLM.
    names = {"architectures": [CLASSES[kind]], "model_type": "qwen3"}
    return {**unsaid, **inner, **outer, **names} | {
        layers.AUX_KEY: config.get(AUX_KEY),
        "use_sliding_window": bool(inner.get("layer_types") and inner.get("sliding_window")),
        "is_causal": False if _two_way(config) else None,
    }


def causal_in_vllm(config: Mapping[str, Any], spec: BlockSpec) -> tuple[int, ...]:
    """The package applies its switch to the sliding layers. vLLM applies it to all of DFlash's, and none of DSpark's."""
    causal = config[INNER].get("is_causal")
    if causal is None and spec.kind == "dflash":
        causal = not _two_way(config)
    return spec.sliding_layers if causal is None else tuple(range(spec.num_hidden_layers if causal else 0))


def write_config(spec: BlockSpec, target: str, architecture: str) -> dict[str, Any]:
    keys = flat.write_config(spec) | {key: getattr(spec, key) for key in SHARED_KEYS}
    outer = SHARED_KEYS + DSPARK_KEYS * (spec.kind == "dspark")
    left_out = {*outer, "architectures", "dflash_config", "target_layer_ids", flat.BONUS, layers.AUX_KEY}
    config = {
        "architectures": [CLASSES[spec.kind]],
        **speculators_keys(spec.kind, spec.drafts, target, architecture),
        INNER: {key: value for key, value in keys.items() if key not in left_out},
        "tie_word_embeddings": False,
        AUX_KEY: list(spec.aux_layers),
        TWO_WAY: not spec.causal_layers,
        **{key: keys[key] for key in outer},
    }
    lacked = {
        "MLA": spec.latent,
        "a mask embedding of its own": spec.own_mask,
        "a partial rope": spec.rope.partial_rotary_factor != 1,
        "a head of another width than the target": spec.hidden_size != spec.target_hidden_size,
        "causal layers without a window": spec.causal_layers not in ((), spec.sliding_layers),
        "both causal and two-way layers": causal_in_vllm(config, spec) != spec.causal_layers,
    }
    if what := next((name for name, used in lacked.items() if used), None):
        raise InputError(f"The speculators layout cannot hold {what}", "Use --layout flat.")
    return config
