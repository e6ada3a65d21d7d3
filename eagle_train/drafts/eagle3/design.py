"""Decide what the head will be, from the recipe, the target and any head to continue."""

from typing import Any

from eagle_train.drafts.design import continued, new_fields, refuse_keys, with_rope
from eagle_train.drafts.eagle3.spec import EXTRA_NORMS, NORM_OPTIONS, Eagle3Spec
from eagle_train.errors import InputError
from eagle_train.recipe.model import HeadSettings
from eagle_train.recipe.vllm import Vllm
from eagle_train.target.spec import TargetSpec


def design(settings: HeadSettings, target: TargetSpec, vllm: Vllm, old: Eagle3Spec | None) -> Eagle3Spec:
    refuse_keys(settings, ("block_size", "markov_rank"), Eagle3Spec.kind)
    if old:
        return continued(old, settings, target, {option: getattr(old, option) for option in NORM_OPTIONS})
    # A vLLM that lacks the other two norms gets the one that it has, which also tames huge states.
    norms: dict[str, Any] = dict.fromkeys(("fc_norm", "norm_output"), vllm.since(EXTRA_NORMS))
    norms["norm_before_fc"] = not vllm.since(EXTRA_NORMS) and settings.attention != "mla"
    norms |= {name: value for name in NORM_OPTIONS if (value := getattr(settings, name)) is not None}
    spec = Eagle3Spec(**new_fields(settings, target), num_hidden_layers=settings.layers or 1, **norms)
    if spec.latent and spec.norm_before_fc:
        raise InputError("Neither engine's MLA head has norm_before_fc", "Use head.fc_norm in its place.")
    return with_rope(spec, settings, target)
