"""The target's rope and served context, from a text config in any family's spelling."""

from collections.abc import Mapping
from typing import Any

from eagle_train.ops.rope import RopeSpec, read_rope
from eagle_train.target.families import Family

SHARES = (
    "partial_rotary_factor",
    "partial_rotary_factors",
    "rotary_pct",
    "rope_pct",
    "rotary_emb_fraction",
)
WIDTHS = "rope_dim", "rotary_dim", "rope_head_dim", "qk_rope_head_dim"
"""Both name the part of each attention head that rope turns: as a share, or in dimensions."""


def _common(value: Any) -> Any:
    """Of a setting that is given for each layer, the one value of all that have it. Anything else stays as it is."""
    each = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(each, list) or not (each := [one for one in each if one]):
        return value
    by_layer = isinstance(value, list) or isinstance(each[0], Mapping)
    return each[0] if by_layer and each.count(each[0]) == len(each) else value


def _settings(text: Mapping[str, Any]) -> Any:
    return _common(text.get("rope_scaling") or text.get("rope_parameters") or {})


def _has_none(text: Mapping[str, Any], given: Mapping[str, Any], family: Family) -> bool:
    by_layer = text.get("no_rope_layers") or text.get("layer_rope_theta")
    return bool(
        family.rotary == 0
        or (family.rope_switch and text.get(family.rope_switch[0]) != family.rope_switch[1])
        or text.get("mla_use_nope", text.get("model_type") == "kimi_linear")
        or text.get("position_embedding_type") in ("nope", "alibi")
        or (isinstance(by_layer, list) and not any(by_layer))
        or (
            text.get("model_type") == "olmo_hybrid"
            and not (given.get("rope_theta") or text.get("rope_theta"))
        )
    )


def _share(text: Mapping[str, Any], given: Mapping[str, Any], head_dim: int) -> Any:
    """The rope dict comes first. MLA keeps its rotary dimensions apart, and turns them all."""
    for source in (given, text):
        for key in SHARES if text.get("kv_lora_rank") else (*SHARES, *WIDTHS):
            if (value := source.get(key)) is not None:
                return min(value / head_dim, 1) if key in WIDTHS and type(value) is int else _common(value)
    return None


def target_rope(text: Mapping[str, Any], family: Family, head_dim: int, where: str) -> RopeSpec | None:
    """None for attention without rope. Raises where no head could have the same."""
    given = _settings(text)
    if not isinstance(given, Mapping):
        return read_rope(text, where)
    if _has_none(text, given, family) or (share := _share(text, given, head_dim)) == 0:
        return None
    rope = {key: value for key, value in given.items() if key not in (*SHARES, *WIDTHS)}
    rope["partial_rotary_factor"] = family.rotary if share is None else share
    if isinstance(theta := _common(text.get("layer_rope_theta")), int | float):
        rope["rope_theta"] = theta
    default = text.get("rotary_emb_base", 10000.0 if text.get("model_type") == "llama" else None)
    return read_rope(
        {**text, "rope_scaling": rope, "rope_theta": _common(text.get("rope_theta"))}, where, default
    )


def served_context(text: Mapping[str, Any], rope: RopeSpec | None, stated: int) -> int:
    """As vLLM stretches `max_position_embeddings`, for a rope that no head can have too."""
    given = _settings(text)
    kind = given.get("rope_type") or given.get("type") if isinstance(given, Mapping) else None
    if kind in ("linear", "dynamic") and "gemma3" not in str(text.get("model_type")):
        factor = rope.factor if rope else given.get("factor")
        return int(stated * factor) if isinstance(factor, int | float) else stated
    return max(stated, (rope and rope.reach) or 0)
