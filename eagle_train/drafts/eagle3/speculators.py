"""The speculators layout's `config.json`, to and from the flat one."""

from collections.abc import Mapping
from typing import Any

from eagle_train.drafts.eagle3 import aux_ids
from eagle_train.drafts.eagle3.spec import NORM_OPTIONS
from eagle_train.drafts.layouts import section, speculators_keys
from eagle_train.errors import InputError

OUTER_KEYS = ("draft_vocab_size", "target_hidden_size", aux_ids.KEY, *NORM_OPTIONS)


def to_flat(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    outer = {key: config[key] for key in OUTER_KEYS if config.get(key) is not None}
    return {"norm_before_residual": True, **section(config, "transformer_layer_config", where), **outer}


def from_flat(flat: Mapping[str, Any], target: str, architecture: str, k: int = 3) -> dict[str, Any]:
    if "kv_lora_rank" in flat or (flat["norm_before_fc"] and flat["fc_norm"]):
        what = "MLA" if "kv_lora_rank" in flat else "norm_before_fc together with fc_norm"
        raise InputError(f"The speculators layout cannot hold {what}", "Use --layout flat.")
    left_out = {*OUTER_KEYS, "architectures", "eagle_config"}
    return {
        "architectures": ["Eagle3DraftModel"],
        **speculators_keys("eagle3", k, target, architecture),
        "transformer_layer_config": {key: value for key, value in flat.items() if key not in left_out},
        "tie_word_embeddings": False,
        **{key: flat[key] for key in OUTER_KEYS},
    }
