"""What the files of all kinds share, in the flat layout and in that of speculators."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from eagle_train.drafts.base import HeadSpec
from eagle_train.errors import HeadError

NEW_HEAD = "Train a new head."
SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"


def flat_keys(spec: HeadSpec) -> dict[str, Any]:
    return {
        "hidden_act": "silu",
        **{key: getattr(spec, key) for key in SIZES},
        "num_key_value_heads": spec.num_attention_heads,
        **asdict(spec.attention),
        "rms_norm_eps": spec.rms_norm_eps,
        "draft_vocab_size": spec.draft_vocab_size,
        "target_hidden_size": spec.target_hidden_size,
        "tie_word_embeddings": False,
        "max_position_embeddings": spec.max_position_embeddings,
        "rope_parameters": spec.rope.parameters(),
        # On transformers 4, vLLM puts this one in place of that, and it is 10,000 if it is absent.
        "rope_theta": spec.rope.rope_theta,
    }


def refusal(what: str, where: str) -> HeadError:
    return HeadError(f"{where} uses {what}, and eagle-train's head has no such form", NEW_HEAD, "unsupported")


def section(config: Mapping[str, Any], name: str, where: str) -> Mapping[str, Any]:
    if not isinstance(keys := config.get(name) or {}, Mapping):
        raise HeadError(f"{where}: {name} is not an object", "Correct config.json.", "unsupported")
    return keys


def is_speculators(config: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in config


def speculators_keys(kind: str, k: int, target: str, architecture: str) -> dict[str, Any]:
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": k}],
            "verifier": {"name_or_path": target, "architectures": [architecture]},
        },
    }


def plainly_named(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some trainers prefix the names, or have another for a single layer."""
    return {name.removeprefix("model.").replace("midlayer.", "layers.0."): x for name, x in tensors.items()}
