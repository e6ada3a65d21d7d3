"""What the designs of all kinds share: sizes that follow the target, its rope, and what continuing may change."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from eagle_train.drafts.interface import Spec
from eagle_train.errors import InputError
from eagle_train.ops.rope import PLAIN_ROPE, SET_HEAD_ROPE, RopeSpec, read_rope
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import GroupedSpec, LatentSpec
from eagle_train.target.spec import TargetSpec

ROPE_WHERE_THE_TARGET_HAS_NONE = RopeSpec(rope_theta=1e7)
"""The engines' heads always rotate. At this base the slowest pairs turn under 0.2 radians in a million tokens."""


def _aux_layers(target: TargetSpec) -> tuple[int, ...]:
    """The engines' default, or the nearest distinct layers in a very shallow target."""
    layers = target.engine_aux_layers
    if len(set(layers)) == 3 and layers[0] >= 2:
        return layers
    return tuple(range(1, target.num_hidden_layers))[-3:] or (1,)


def _query_heads(target: TargetSpec) -> int:
    """The engines need a count that divides the width. A power of two also suits tensor parallelism."""
    heads = target.num_attention_heads
    return (
        heads
        if target.hidden_size % heads == 0
        else math.gcd(target.hidden_size, 1 << (heads.bit_length() - 1))
    )


def _attention(settings: HeadSettings, target: TargetSpec, heads: int) -> GroupedSpec | LatentSpec:
    if settings.attention == "mla":
        width = target.head_dim
        return target.latent or LatentSpec(target.hidden_size // 2, 4 * width, width, width // 4 * 2, width)
    if target.latent:
        return GroupedSpec(math.gcd(heads, 8), 128)
    return GroupedSpec(math.gcd(heads, target.num_key_value_heads), target.head_dim)


def with_rope(spec: Spec, settings: HeadSettings, target: TargetSpec) -> Spec:
    if isinstance(settings.rope, dict):
        rope = read_rope({"rope_parameters": settings.rope}, "head.rope")
    elif not target.rope_fault:
        rope = target.rope or ROPE_WHERE_THE_TARGET_HAS_NONE
    elif settings.init:
        rope = spec.rope
    else:
        raise InputError(target.rope_fault, SET_HEAD_ROPE)
    if spec.latent:
        fix = "Set" if settings.init else "Use head.attention=llama, or set"
        rope = rope.for_latent_attention("The head", f"{fix} head.rope to a plain one, as in {PLAIN_ROPE}.")
    return replace(spec, rope=rope, max_position_embeddings=target.context)


def new_fields(settings: HeadSettings, target: TargetSpec) -> dict[str, Any]:
    """A new head's fields of `HeadSpec`, but for its layers. `with_rope` then gives it its rope."""
    heads, width = _query_heads(target), target.hidden_size
    # A narrow `intermediate_size` is one expert's.
    dense = target.intermediate_size if target.intermediate_size >= 2 * width else 4 * width
    return {
        "hidden_size": width,
        "intermediate_size": settings.intermediate_size or dense,
        "num_attention_heads": heads,
        "attention": _attention(settings, target, heads),
        "rope": ROPE_WHERE_THE_TARGET_HAS_NONE,
        "max_position_embeddings": target.context,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": target.vocab_size,
        "target_hidden_size": width,
        "aux_layers": tuple(settings.aux_layers or _aux_layers(target)),
        "rms_norm_eps": target.rms_norm_eps,
        "sliding_window": settings.sliding_window,
    }


def refuse_keys(settings: HeadSettings, keys: tuple[str, ...], kind: str) -> None:
    """Those of another kind, which would do nothing."""
    if key := next((key for key in keys if getattr(settings, key) is not None), None):
        raise InputError(
            f"head.{key} does not apply to head.kind={kind}", "Leave it unset, or change head.kind."
        )


def continued(old: Spec, settings: HeadSettings, target: TargetSpec, own: Mapping[str, Any]) -> Spec:
    """`own` has the old head's values for those of its kind's keys that cannot change."""
    fixed = {**own, "intermediate_size": old.intermediate_size}
    fixed |= {
        "attention": "mla" if old.latent else "llama",
        "layers": old.num_hidden_layers,
        "draft_vocab_size": old.draft_vocab_size,
    }
    for key, value in fixed.items():
        if getattr(settings, key) not in (None, "auto", value):
            raise InputError(
                f"head.{key} is {getattr(settings, key)}, and the head to continue has {value}",
                f"Leave head.{key} unset, or train a new head without --init.",
            )
    layers = tuple(settings.aux_layers or old.aux_layers)
    if len(layers) != len(old.aux_layers):
        raise InputError(
            f"The head to continue takes {len(old.aux_layers)} aux layers", "List as many in head.aux_layers."
        )
    spec = replace(old, aux_layers=layers, sliding_window=settings.sliding_window or old.sliding_window)
    return spec if settings.rope is None else with_rope(spec, settings, target)
