"""Aux layer ids in a flat config. vLLM reads the top-level key, and SGLang the one in `eagle_config`.

We count as vLLM does. SGLang adds 1 to the nested ids, by a rule that depends on the target.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from eagle_train.drafts.layouts import section
from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec

KEY = "eagle_aux_hidden_state_layer_ids"
SHIFTED_ONLY_FROM_ONE = "DeepseekV", "KimiK25", "GlmMoeDsa"


def nested_ids(layers: tuple[int, ...], architecture: str) -> list[int]:
    if architecture.startswith(SHIFTED_ONLY_FROM_ONE) and layers[0] > 2:
        return list(layers)
    return [layer - 1 for layer in layers]


def as_sglang_reads(nested: tuple[int, ...], target: TargetSpec) -> tuple[int, ...]:
    if target.architecture.startswith(SHIFTED_ONLY_FROM_ONE):
        shift = nested[0] == 1
    else:
        shift = not (target.architecture.startswith("GptOss") and nested[-1] == target.num_hidden_layers)
    return tuple(layer + shift for layer in nested)


def _listed(config: Mapping[str, Any], where: str) -> tuple[int, ...]:
    ids = config.get(KEY) or []
    if not isinstance(ids, list) or not all(type(layer) is int for layer in ids):
        raise InputError(f"{where}: {KEY} is not a list of integers", "Correct config.json.")
    return tuple(sorted(ids))


def read_aux_layers(config: Mapping[str, Any], target: TargetSpec | None, where: str) -> tuple[int, ...]:
    """The layers on which the head was trained."""
    if top := _listed(config, where):
        return top
    if target is None:
        raise InputError(f"{where}: its aux layers depend on the target", "Pass --target.")
    if not (nested := _listed(section(config, "eagle_config", where), where)):
        return target.engine_aux_layers
    layers = as_sglang_reads(nested, target)
    log.warning(
        "%s names its aux layers only in eagle_config. Read by SGLang's rule, they are %s. vLLM would serve "
        "this file on %s (its old runner on %s); `eagle-train export` writes both keys.",
        *(where, list(layers), list(target.engine_aux_layers), list(nested)),
    )
    return layers


def misread(config: Mapping[str, Any], trained: tuple[int, ...], target: TargetSpec) -> Iterator[Finding]:
    """Where an engine would take other layers from this config than those that the head was trained on."""
    top, nested = (
        _listed(part, "The head") for part in (config, section(config, "eagle_config", "The head"))
    )
    default = target.engine_aux_layers
    read = {"vLLM": top or default, "SGLang": as_sglang_reads(nested, target) if nested else default}
    for engine, layers in read.items():
        if layers != trained:
            message = f"{engine} would feed this head the layers {list(layers)}, and it was trained on {list(trained)}."
            fix = "`eagle-train export` writes the key that each engine reads."
            yield Finding("aux_layers", "error" if engine == "vLLM" else "warning", message, fix)
