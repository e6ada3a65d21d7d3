"""The keys of a block draft's `config.json` that can be wrong while every tensor fits."""

from dataclasses import replace
from typing import Any, TypeVar

from eagle_train.drafts.block.spec import BlockSpec, DSparkSpec
from eagle_train.target.overrides import levels
from eagle_train.target.spec import TargetSpec

Spec = TypeVar("Spec", bound=BlockSpec)

STOP_TOKENS = 4


def _mask_tokens(spec: BlockSpec, target: TargetSpec) -> list[int]:
    """Trainers take a special token, or one that is never used."""
    special = (
        level.get(f"{name}_token_id") for level in levels(target.config) for name in ("pad", "unk", "bos")
    )
    ids = {0, spec.vocab_size - 1, spec.mask_token_id - 1, spec.mask_token_id + 1}
    ids |= {*sorted(target.stop_ids)[:STOP_TOKENS], *(each for each in special if isinstance(each, int))}
    return sorted(each for each in ids if 0 <= each < spec.vocab_size)


def suspects(spec: Spec, target: TargetSpec) -> dict[str, dict[Any, Spec]]:
    every = tuple(range(spec.num_hidden_layers))
    keys: dict[str, dict[Any, Spec]] = {}
    if not spec.own_mask:
        keys["mask_token_id"] = {
            each: replace(spec, mask_token_id=each) for each in _mask_tokens(spec, target)
        }
    if not spec.latent:
        keys["is_causal"] = {each: replace(spec, causal_layers=every * each) for each in (False, True)}
    if isinstance(spec, DSparkSpec):  # The engines' DFlash has no such choice.
        keys["sample_from_anchor"] = {each: replace(spec, sample_from_anchor=each) for each in (False, True)}
    return {
        key: {value: other for value, other in specs.items() if other != spec} for key, specs in keys.items()
    }
