"""Apply `--hf-overrides` to a config as vLLM does."""

from collections.abc import Mapping
from typing import Any

from eagle_train.errors import InputError
from eagle_train.progress import log

ROPE_DICTS = "rope_scaling", "rope_parameters"
ROPE_KEYS = (*ROPE_DICTS, "rope_theta")
TEXT_KEYS = "text_config", "llm_config", "thinker_config"
"""Where a wrapper keeps its text model's config, or another wrapper of it."""


def _text_key(config: Mapping[str, Any]) -> str | None:
    return next((key for key in TEXT_KEYS if isinstance(config.get(key), Mapping)), None)


def levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The text model's config, and then each wrapper's around it."""
    return [*levels(config[key]), config] if (key := _text_key(config)) else [config]


def _rope_dict(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def _with_whole_rope(text: Mapping[str, Any], given: Mapping[str, Any], *, merge: bool) -> dict[str, Any]:
    if not any(key in given for key in ROPE_KEYS):
        return dict(given)
    if not all(isinstance(given.get(key), Mapping | None) for key in ROPE_DICTS):
        raise InputError("The rope override is not an object", 'Write it as {"rope_parameters": {...}}.')
    old, new = _rope_dict(text), _rope_dict(given)
    if any(isinstance(value, Mapping) for value in (new or old).values()):  # One for each kind of layer.
        return dict(given)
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
    if not (inner := _text_key(config)):
        if "text_config" in overrides:
            raise InputError(
                "The target has no text_config to override", "Put the overrides at the top level."
            )
        return _with_whole_rope(config, overrides, merge=False)
    if misplaced := [key for key in (*ROPE_KEYS, "max_position_embeddings") if key in overrides]:
        raise InputError(
            f"The override of {misplaced[0]} would not reach the target, which keeps it under {inner}",
            f'Write it as {{"{inner}": {{...}}}}, for vLLM too.',
        )
    if not isinstance(nested := overrides.get(inner), Mapping):
        return dict(overrides)
    if _text_key(config[inner]):
        return dict(overrides) | {inner: complete(config[inner], nested)}
    return dict(overrides) | {inner: _with_whole_rope(config[inner], nested, merge=True)}


def apply(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` comes from `complete`."""
    result = {
        key: value
        for key, value in config.items()
        if key not in ROPE_KEYS or "rope_parameters" not in overrides
    }
    for key, value in overrides.items():
        result[key] = apply(config[key], value) if key == _text_key(config) else value
    return result
