"""All that defines an MTP layer, apart from its weights. Its `config.json` is the target's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.mtp.families import SUPPORTED, Family, declared_layers, family_of
from eagle_train.errors import HeadError
from eagle_train.records import GroupedSpec
from eagle_train.target.overrides import levels
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec, parse_target

FEEDBACK = "mtp_feeds_back_normed_state"
"""Our key. vLLM ignores it."""
LEFT_OUT = "eagle_train", "auto_map", FEEDBACK
"""`auto_map` names code files, which vLLM would seek beside the layer."""


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    kind = "mtp"

    normed_feedback: bool = True
    """Whether a later step gets the state after the layer's last norm."""
    config: str = field(default="{}", compare=False, repr=False)
    """As JSON."""

    @cached_property
    def text(self) -> dict[str, Any]:
        return levels(json.loads(self.config))[0]

    @property
    def family(self) -> Family:
        family = family_of(self.text)
        assert family is not None
        return family

    @property
    def exact_context(self) -> int | None:
        """GLM-5.1's layer attends only to so many positions, which an indexer picks. Ours attends to all."""
        return self.text.get("index_topk")

    def stored_name(self, name: str) -> str:
        """A parameter's, in the checkpoint."""
        ours, theirs = next(pair for pair in self.family.names.items() if name.startswith(f"{pair[0]}."))
        return theirs.format(L=self.aux_layers[0]) + name.removeprefix(ours)


def read_config(config: Mapping[str, Any], target: TargetSpec | None, where: str) -> MtpSpec:
    kept = {key: value for key, value in config.items() if key not in LEFT_OUT}
    text, other_kind = levels(kept)[0], "Use a draft of another kind."
    if (family := family_of(text)) is None:
        cause = f"{where} is an MTP draft, or has one, but not of {SUPPORTED}"
        raise HeadError(cause, other_kind, "unsupported")
    if (count := declared_layers(text)) != 1:
        raise HeadError(
            f"{where} has {count} MTP layers, and eagle-train runs only one", other_kind, "unsupported"
        )
    try:
        own = parse_target(Repository(where[0].lower() + where[1:]), kept, {}, {})
    except (TypeError, KeyError, AttributeError) as error:
        raise HeadError(
            f"{where} has a config with a value of the wrong type", "Restore config.json.", "unsupported"
        ) from error
    if target and (own.model_type, own.num_hidden_layers) != (target.model_type, target.num_hidden_layers):
        raise HeadError(
            f"{where} is for a {own.model_type} model of {own.num_hidden_layers} layers, "
            f"and {target.repository} is a {target.model_type} model of {target.num_hidden_layers}",
            "Use an MTP layer that was made for this target.",
            "wrong_target",
        )
    rotated = target if target and not family.own_rope else own
    if rotated.rope is None:
        raise HeadError(rotated.rope_fault or f"{where} has no rope", other_kind, "unsupported")
    grouped = GroupedSpec(own.num_key_value_heads, own.head_dim, bool(text.get("attention_bias")))
    return MtpSpec(
        hidden_size=own.hidden_size,
        intermediate_size=own.intermediate_size,
        num_attention_heads=own.num_attention_heads,
        attention=own.latent or grouped,
        rope=rotated.rope.for_latent_attention(where, other_kind) if own.latent else rotated.rope,
        max_position_embeddings=own.context,
        vocab_size=own.vocab_size,
        draft_vocab_size=own.vocab_size,
        target_hidden_size=own.hidden_size,
        aux_layers=(own.num_hidden_layers,),
        rms_norm_eps=own.rms_norm_eps,
        normed_feedback=config.get(FEEDBACK) is not False,
        config=json.dumps(kept),
    )


def write_config(spec: MtpSpec) -> dict[str, Any]:
    return json.loads(spec.config) | ({FEEDBACK: spec.normed_feedback} if spec.family.unnormed_before else {})
