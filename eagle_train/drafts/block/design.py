"""Decide what a block draft will be, from the recipe, the target and any draft to continue."""

import math
from dataclasses import replace
from typing import TypeVar

from eagle_train.drafts.block.spec import BlockSpec, DSparkSpec
from eagle_train.drafts.design import continued, new_fields, refuse_keys, with_rope
from eagle_train.errors import InputError
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import GroupedSpec
from eagle_train.target.spec import TargetSpec

Spec = TypeVar("Spec", bound=BlockSpec)

DRAFTS, MARKOV_RANK = 7, 256
FEW_LAYERS, LAYERS, WIDE = 2, 5, 2048
"""A wide target's draft has as many layers as the published ones. Five would cost a narrow target too much."""
VALUE_WIDTH = 1024
"""The target's states reach a block only through its values, so a narrow target's are widened to about this. A wide
target's stay as they are, as in the published drafts: in five layers, more would take much of the engine's cache."""
OF_EAGLE3 = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"


def _with_wide_values(shape: GroupedSpec, heads: int) -> GroupedSpec:
    """The target's count doubled, or one for each query head. Others may not divide among the target's GPUs."""
    doubled = (shape.num_key_value_heads << times for times in range(heads.bit_length()))
    counts = [*(count for count in doubled if heads % count == 0), heads]
    count = min(counts, key=lambda count: abs(math.log(count * shape.head_dim / VALUE_WIDTH)))
    return replace(shape, num_key_value_heads=count)


def _new(kind: type[Spec], settings: HeadSettings, target: TargetSpec) -> Spec:
    dspark, fields = issubclass(kind, DSparkSpec), new_fields(settings, target)
    if isinstance(fields["attention"], GroupedSpec):
        if target.hidden_size < WIDE:
            fields["attention"] = _with_wide_values(fields["attention"], fields["num_attention_heads"])
    elif not dspark:
        raise InputError("No engine has a DFlash with MLA", "Use head.attention=llama, or head.kind=dspark.")
    elif fields["attention"].q_lora_rank is None:  # The engine's MLA draft needs one.
        fields["attention"] = replace(fields["attention"], q_lora_rank=target.hidden_size // 2)
    spec = kind(
        **fields,
        num_hidden_layers=settings.layers or (LAYERS if target.hidden_size >= WIDE else FEW_LAYERS),
        block_size=settings.block_size or DRAFTS + (not dspark),
        # A token that ends a reply has a trained embedding, and is never an anchor.
        mask_token_id=min(target.stop_ids, default=target.vocab_size - 1),
        sample_from_anchor=dspark,
        markov_rank=(settings.markov_rank or MARKOV_RANK) * dspark,
        enable_confidence_head=dspark,
        confidence_head_with_markov=dspark,
    )
    return with_rope(spec, settings, target)


def _with_window(spec: Spec) -> Spec:
    """On every layer, unless the draft has it on some already."""
    if spec.sliding_window is None or spec.sliding_layers:
        return spec
    if spec.latent:
        raise InputError("The engine's MLA DSpark has no sliding window", "Leave head.sliding_window unset.")
    return replace(spec, sliding_layers=tuple(range(spec.num_hidden_layers)))


def design(kind: type[Spec], settings: HeadSettings, target: TargetSpec, old: Spec | None) -> Spec:
    """A draft that is continued may get another block size."""
    refuse_keys(settings, OF_EAGLE3 + ("markov_rank",) * (not issubclass(kind, DSparkSpec)), kind.kind)
    if old is None:
        spec = _new(kind, settings, target)
    else:
        spec = continued(old, settings, target, {"markov_rank": old.markov_rank})
        spec = replace(spec, block_size=settings.block_size or old.block_size)
    if spec.sliding_window and spec.sliding_window < spec.shortest_window:
        fix = f"Set head.sliding_window to {spec.shortest_window} or more."
        raise InputError("A block's last slot would see nothing of the context", fix)
    return _with_window(spec)
