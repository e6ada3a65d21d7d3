"""Apply `--hf-overrides` to a config as vLLM does."""

from collections.abc import Mapping
from typing import Any

from eagle_train.errors import InputError
from eagle_train.progress import log

ROPE_DICTS = "rope_scaling", "rope_parameters"
ROPE_KEYS = (*ROPE_DICTS, "rope_theta")


def _rope_dict(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def _with_whole_rope(text: Mapping[str, Any], given: Mapping[str, Any], *, merge: bool) -> dict[str, Any]:
    if not any(key in given for key in ROPE_KEYS):
        return dict(given)
    if not all(isinstance(given.get(key), Mapping | None) for key in ROPE_DICTS):
        raise InputError("The rope override is not an object", 'Write it as {"rope_parameters": {...}}.')
    old, new = _rope_dict(text), _rope_dict(given)
    if "type" in new:
        new.setdefault("rope_type", new.pop("type"))
    old.setdefault("rope_type", old.pop("type", "default"))
    replaced = not merge and any(key in given for key in ROPE_DICTS)
    rope = ({"rope_type": "default"} if replaced else old) | new
    theta = new.get("rope_theta") or given.get("rope_theta")
    if theta is None and replaced:
        log.warning(
            "The rope override has no rope_theta, and vLLM replaces the whole dict, theta included. "
            "The target's theta is added here and in the printed commands: serve with those."
        )
    rope["rope_theta"] = theta or old.get("rope_theta") or text.get("rope_theta")
    return {key: value for key, value in given.items() if key not in ROPE_KEYS} | {"rope_parameters": rope}


def complete(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides with their rope as one whole `rope_parameters` dict, which every reader takes alike."""
    if "text_config" not in config:
        if "text_config" in overrides:
            raise InputError(
                "The target has no text_config to override", "Put the overrides at the top level."
            )
        return _with_whole_rope(config, overrides, merge=False)
    if misplaced := [key for key in (*ROPE_KEYS, "max_position_embeddings") if key in overrides]:
        raise InputError(
            f"The override of {misplaced[0]} would not reach the target, which keeps it under text_config",
            'Write it as {"text_config": {...}}, for vLLM too.',
        )
    if not isinstance(nested := overrides.get("text_config"), Mapping):
        return dict(overrides)
    return dict(overrides) | {"text_config": _with_whole_rope(config["text_config"], nested, merge=True)}


def apply(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` comes from `complete`."""
    result = {
        key: value
        for key, value in config.items()
        if key not in ROPE_KEYS or "rope_parameters" not in overrides
    }
    for key, value in overrides.items():
        result[key] = apply(config[key], value) if key == "text_config" else value
    return result
