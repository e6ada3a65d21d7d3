"""What vLLM and SGLang make of a block draft, by the source of vLLM 0.19 to 0.36 and of SGLang 1.0."""

from collections.abc import Iterator, Mapping
from typing import Any

from eagle_train.drafts.block import flat, layers, speculators
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.layouts import is_speculators
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec

RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"
ADDS_ONE = 22
"""The first release of vLLM to count `target_layer_ids` rightly."""
READS_ANCHOR_KEY = 27
"""The first to read a DSpark's `sample_from_anchor`, in place of `dspark_bonus_anchor`."""
COPIES_ROPE = 28
"""The only one to give a DFlash the layout of the target's rope."""
ONE_RUNNER = 34
"""The first without the V1 model runner."""
DFLASH_FROM_ANCHOR = 35
"""The first whose DFlash can draft from the anchor's slot."""
EXPORT = "`eagle-train export` writes the keys that each engine reads."


def _mixed(spec: BlockSpec) -> bool:
    return 0 < len(spec.sliding_layers) < spec.num_hidden_layers


def vllm_features(spec: BlockSpec) -> dict[str, int]:
    dflash = spec.kind == "dflash"
    features = [
        ("DFlash", 20, dflash),
        ("DSpark", 25, not dflash),
        ("DSpark with MLA", 27, spec.latent),
        ("causal layers in a block draft", 23, spec.causal_layers),
        ("sliding window in a block draft", 25, spec.sliding_layers),
        ("mask_embedding.pt", 25, spec.own_mask),
        ("mix of sliding and full layers", 26, _mixed(spec)),
        ("sample_from_anchor in a DFlash", DFLASH_FROM_ANCHOR, dflash and spec.sample_from_anchor),
    ]
    return {name: release for name, release, used in features if used}


def serving_findings(spec: BlockSpec, target: TargetSpec, recipe: Recipe, vllm: Vllm) -> Iterator[Finding]:
    if (k := recipe.eval.k) > spec.drafts:
        message = f"k is {k}, and the head is trained for at most {spec.drafts} drafts. vLLM serves it without a word."
        fix = f"Use -k {spec.drafts} or less, or train with a head.block_size of {k + spec.idle_slots}."
        yield Finding("engine_support", "warning", message, fix)
    on_v1 = recipe.server.env.get(RUNNER_VARIABLE) == "0" and (vllm.release or 0) < ONE_RUNNER
    if on_v1 and (spec.kind == "dspark" or _mixed(spec)):
        what = "DSpark" if spec.kind == "dspark" else "mix of sliding and full layers"
        message = f"server.env chooses vLLM's V1 model runner, which has no {what}."
        yield Finding("engine_support", "error", message, f"Remove {RUNNER_VARIABLE} from server.env.")
    if spec.kind != "dflash":
        return
    if spec.sample_from_anchor and vllm.release is None:
        message = (
            f"vLLM before 0.{DFLASH_FROM_ANCHOR} has no sample_from_anchor in a DFlash, as this head needs."
        )
        yield Finding("engine_support", "warning", message, "Set server.vllm_version to have it checked.")
    if vllm.release == COPIES_ROPE and target.latent and target.rope:
        message = (
            f"vLLM {vllm.version} would give this head the target's interleaved rope, in place of its own."
        )
        yield Finding("rope_mismatch", "error", message, "Serve it with another release of vLLM.")


def sglang_differences(spec: BlockSpec) -> list[str]:
    dflash, reduced = spec.kind == "dflash", spec.draft_vocab_size < spec.vocab_size
    whole = "a reduced vocabulary, which head.draft_vocab_size=full avoids"
    cases = {
        "has no K3DSparkModel, the class of a DSpark with MLA": spec.latent,
        f"cannot load {whole}": reduced and not dflash,
        f"would use the target's whole output layer in place of {whole}": reduced and dflash,
        "ignores sample_from_anchor in a DFlash": dflash and spec.sample_from_anchor,
        "reads mask_embedding.pt only from a local folder": spec.own_mask,
        "needs a head as wide as the target": spec.hidden_size != spec.target_hidden_size,
    }
    return [difference for difference, applies in cases.items() if applies]


def _in_speculators_layout(config: Mapping[str, Any], spec: BlockSpec) -> Iterator[Finding]:
    if (causal := speculators.causal_in_vllm(config, spec)) != spec.causal_layers:
        message = (
            f"vLLM would make the layers {list(causal)} of this head causal, "
            f"and it was trained with {list(spec.causal_layers)}."
        )
        yield Finding("engine_support", "error", message, EXPORT)
    if spec.kind == "dflash":
        message = "SGLang cannot load a DFlash in the speculators layout."
        yield Finding("engine_support", "warning", message, "`export` writes the flat one.")


def _unread_dspark_keys(config: Mapping[str, Any], spec: BlockSpec, vllm: Vllm) -> Iterator[Finding]:
    if "markov_rank" not in config:
        message = "vLLM looks for markov_rank at the top of config.json, and fails to start without it."
        yield Finding("engine_support", "error", message, EXPORT)
    read = (
        config.get("sample_from_anchor", True) if vllm.since(READS_ANCHOR_KEY) else not config.get(flat.BONUS)
    )
    if read != spec.sample_from_anchor:
        message = f"vLLM would serve this head with sample_from_anchor={read}, and so take each draft from the wrong slot."
        yield Finding("engine_support", "error", message, EXPORT)


def config_findings(config: Mapping[str, Any], spec: BlockSpec, vllm: Vllm) -> Iterator[Finding]:
    if is_speculators(config):
        yield from _in_speculators_layout(config, spec)
        return
    if not vllm.since(ADDS_ONE) and not config.get(layers.AUX_KEY):
        early = [layer - 1 for layer in spec.aux_layers]
        message = f"vLLM {vllm.version} would feed this head the layers {early}, each one too early."
        yield Finding("aux_layers", "error", message, EXPORT)
    if spec.kind == "dspark":
        yield from _unread_dspark_keys(config, spec, vllm)
    in_sglang = layers.read_windows(
        {**config, "dflash_config": {"swa_window_size": spec.sliding_window}}, "The head"
    )
    if (in_sglang["sliding_layers"], in_sglang["causal_layers"]) != (spec.sliding_layers, spec.causal_layers):
        message = "SGLang ignores use_swa and causal in dflash_config, so this head's layers would attend otherwise."
        yield Finding("engine_support", "warning", message, EXPORT)
