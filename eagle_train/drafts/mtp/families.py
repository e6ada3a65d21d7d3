"""What each family's MTP layer is made of, and how vLLM runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

NORMED_FEEDBACK = 34
"""The first release of vLLM in which GLM-4.5's later steps get the state after the layer's last norm."""


@dataclass(frozen=True)
class Family:
    package: str
    """In `transformers.models`."""
    classes: str
    """What the names of its classes begin with."""
    names: Mapping[str, str]
    """Where the checkpoint keeps each of our modules. `{L}` is the target's number of layers."""
    alone: Mapping[str, Any] = field(default_factory=dict)
    """The config keys that make layer 0 one like the MTP layer."""
    qwen: bool = False
    """Its attention has a gate, and its row at position 0 keeps its token, which the others leave out."""
    own_rope: bool = False
    """vLLM reads its rope from the draft's `config.json`, which `--hf-overrides` does not reach."""
    unnormed_before: int | None = None
    """Releases of vLLM before this one feed back the state before the last norm."""
    undeclared: bool = False
    """It may have a layer that the config does not mention."""


_AFTER_THE_LAYERS = {
    "layer.enorm": "model.layers.{L}.enorm",
    "layer.hnorm": "model.layers.{L}.hnorm",
    "layer.eh_proj": "model.layers.{L}.eh_proj",
    "layer.mtp_block": "model.layers.{L}",
    "norm": "model.layers.{L}.shared_head.norm",
}
_BESIDE_THE_MODEL = {
    "layer.enorm": "mtp.pre_fc_norm_embedding",
    "layer.hnorm": "mtp.pre_fc_norm_hidden",
    "layer.eh_proj": "mtp.fc",
    "layer.mtp_block": "mtp.layers.0",
    "norm": "mtp.norm",
}
_QWEN = Family("qwen3_5", "Qwen3_5", _BESIDE_THE_MODEL, {"layer_types": ["full_attention"]}, qwen=True)
_DEEPSEEK = Family(
    "deepseek_v3", "DeepseekV3", _AFTER_THE_LAYERS, {"first_k_dense_replace": 0}, own_rope=True
)
_FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": replace(_QWEN, package="qwen3_5_moe", classes="Qwen3_5Moe"),
    "qwen3_next": replace(_QWEN, package="qwen3_next", classes="Qwen3Next", undeclared=True),
    "deepseek_v3": _DEEPSEEK,
    "glm_moe_dsa": replace(_DEEPSEEK, package="glm_moe_dsa", classes="GlmMoeDsa"),
    "glm4_moe": replace(
        _DEEPSEEK, package="glm4_moe", classes="Glm4Moe", own_rope=False, unnormed_before=NORMED_FEEDBACK
    ),
}
SUPPORTED = "Qwen3.5, Qwen3.6, Qwen3-Next, DeepSeek-V3, GLM-4.5 or GLM-5.1"


def family_of(text: Mapping[str, Any]) -> Family | None:
    """`text` is the text model's config."""
    return _FAMILIES.get(str(text.get("model_type")).removesuffix("_text"))


def declared_layers(text: Mapping[str, Any]) -> Any:
    family = family_of(text)
    counts = (text[key] for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers") if key in text)
    return next(counts, int(bool(family and family.undeclared)))
