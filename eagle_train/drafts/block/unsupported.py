"""What a block draft's `config.json` can ask of an engine, and this head does not compute."""

from collections.abc import Iterator, Mapping
from typing import Any

from eagle_train.drafts.layouts import refusal, section

ONLY_AS = {
    "hidden_act": "silu",
    "use_aux_hidden_state": True,
    "logit_scale": 1,
    "output_multiplier": 1,
    "input_embedding_scale": 1,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "markov_head_type": "vanilla",
    "dspark_markov_head_type": "vanilla",
    "attention_mode": "gqa",
    "projector_type": "dspark",
}
"""Each with the one value that this head computes."""
ONLY_OFF = (
    "quantization_config",
    "mlp_bias",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "final_logit_softcapping",
    "use_gemma_norm",
    "zero_centered_gamma",
    "use_attn_output_gate",
    "gating",
    "clip_attn_output",
    "clip_mlp_output",
    "attention_modes",
    "use_hc",
    "conv_kernel_size",
    "selector_rank",
    "conditional_head",
    "mtp_t1_residual",
    "dspark_draft_topk",
    "mla_use_nope",
    "mla_use_output_gate",
    "mla_use_qk_norm",
)
SECTIONS = "eagle_config", "dflash_config", "dspark_config"


def _others(keys: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{key}={keys[key]}" for key, value in ONLY_AS.items() if keys.get(key) not in (None, value))
    yield from (key for key in ONLY_OFF if keys.get(key))


def refuse_other_arithmetic(config: Mapping[str, Any], where: str) -> None:
    """The engines look for such keys at the top and in the sections, each in its own order."""
    for keys in (config, *(section(config, name, where) for name in SECTIONS)):
        if other := next(_others(keys), None):
            raise refusal(other, where)
