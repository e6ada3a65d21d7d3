"""What a flat config says of layers: which of the target's it reads, and how each of its own attends."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.layouts import refusal, section
from eagle_train.errors import InputError
from eagle_train.target.spec import positive

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
FULL, SLIDING = "full_attention", "sliding_attention"
AUX_SOURCES = (
    (None, AUX_KEY, 0),
    ("dflash_config", "target_layer_ids", 1),
    (None, "dspark_target_layer_ids", 1),
    (None, "target_layer_ids", 1),
    ("dflash_config", "layer_ids", 0),
    ("eagle_config", "layer_ids", 0),
)
"""In vLLM's order: the section, the key, and what makes its ids ours."""


def read_aux_layers(config: Mapping[str, Any], where: str) -> tuple[int, ...]:
    found: dict[tuple[int, ...], str] = {}
    for name, key, shift in AUX_SOURCES:
        ids = (section(config, name, where) if name else config).get(key) or []
        if not isinstance(ids, list) or not all(type(layer) is int for layer in ids):
            raise InputError(f"{where}: {key} is not a list of integers", "Correct config.json.")
        if ids != sorted(ids):
            raise refusal(f"{key} out of order, which no engine follows", where)
        if ids:
            found.setdefault(tuple(layer + shift for layer in ids), key)
    if not found:
        raise InputError(f"{where} names no target_layer_ids", "Add those on which it was trained.")
    if len(found) > 1:
        named = " and ".join(f"{list(ids)} by {key}" for ids, key in found.items())
        fix = "In config.json, keep the key that its trainer wrote."
        raise InputError(f"{where} reads the aux layers {named}", fix)
    return next(iter(found))


def _layer_types(config: Mapping[str, Any], where: str) -> list[str]:
    """As transformers' Qwen3 config completes them."""
    count = config["num_hidden_layers"]
    if (types := config.get("layer_types")) is None:
        slides = config.get("use_sliding_window") and config.get("sliding_window", 4096)
        first = config.get("max_window_layers", 28) if slides else count
        return [SLIDING if at >= first else FULL for at in range(count)]
    if not isinstance(types, list) or len(types) != count:
        raise InputError(f"{where}: layer_types does not list {count} layers", "Correct config.json.")
    if other := [each for each in types if each not in (FULL, SLIDING)]:
        raise refusal(f"layers of the type {other[0]}", where)
    return types


def read_windows(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    nested, types = section(config, "dflash_config", where), _layer_types(config, where)
    every = tuple(range(len(types)))
    listed = tuple(at for at in every if types[at] == SLIDING)
    sliding = listed or (every if nested.get("use_swa") else ())
    causal = nested.get("causal") if config.get("is_causal") is None else config["is_causal"]
    window = None
    if sliding:
        top = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        window = positive({"sliding_window": nested.get("swa_window_size", top)}, "sliding_window", where)
    return {
        "sliding_window": window,
        "sliding_layers": sliding,
        "causal_layers": listed if causal is None else every if causal else (),
    }


def write_windows(spec: BlockSpec) -> dict[str, Any]:
    return {
        "layer_types": [SLIDING if spec.window_of(at) else FULL for at in range(spec.num_hidden_layers)],
        "sliding_window": spec.sliding_window,
        # Without this, transformers drops the window.
        "use_sliding_window": bool(spec.sliding_layers),
    }
