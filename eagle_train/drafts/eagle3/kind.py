"""EAGLE-3 as a kind of draft."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from eagle_train.drafts import clues
from eagle_train.drafts.eagle3 import aux_ids, design, flat, speculators, start
from eagle_train.drafts.eagle3.head import Eagle3Head
from eagle_train.drafts.eagle3.spec import EXTRA_NORMS, Eagle3Spec
from eagle_train.drafts.interface import Kind, Layout
from eagle_train.drafts.layouts import is_speculators, plainly_named
from eagle_train.drafts.start import random_weights
from eagle_train.recipe.model import HeadSettings
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Features, Finding, GroupedSpec, Hyperparameters, LatentSpec
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tensors import TargetTensors

LAST_ON_TRANSFORMERS_4 = 23


class Eagle3(Kind[Eagle3Spec]):
    title, article, head = "EAGLE-3", "an", Eagle3Head
    speculators_needs_embedding = True

    def design(
        self, settings: HeadSettings, target: TargetSpec, vllm: Vllm, old: Eagle3Spec | None
    ) -> Eagle3Spec:
        return design.design(settings, target, vllm, old)

    def new_weights(
        self,
        spec: Eagle3Spec,
        target: TargetTensors,
        draft_ids: Tensor,
        hyper: Hyperparameters,
        samples: Iterable[Features],
    ) -> dict[str, Tensor]:
        weights = random_weights(Eagle3Head.on_meta(spec), target, draft_ids, hyper.seed)
        return start.fitted(weights, spec, samples) if hyper.fitted_start else weights

    def recognises(self, config: Mapping[str, Any]) -> bool:
        if "eagle3" in clues.words(config) or "draft_vocab_size" in config:
            return True
        return "eagle_config" in config and "eagle" not in clues.labels(config) and not clues.has_mtp(config)

    def read_config(self, config: Mapping[str, Any], target: TargetSpec | None, where: str) -> Eagle3Spec:
        return flat.read_config(
            speculators.to_flat(config, where) if is_speculators(config) else config, target, where
        )

    def write_config(
        self, spec: Eagle3Spec, layout: Layout, target: str, architecture: str
    ) -> dict[str, Any]:
        config = flat.write_config(spec, architecture)
        return config if layout == "flat" else speculators.from_flat(config, target, architecture)

    def config_needs_target(self, spec: Eagle3Spec) -> bool:
        return spec.aux_layers[0] > 2

    def read_weights(self, spec: Eagle3Spec, tensors: dict[str, Tensor], where: str) -> dict[str, Tensor]:
        weights = plainly_named(tensors)
        for twin, name in _twins(spec).items():
            if twin in weights:
                weights.setdefault(name, weights.pop(twin))
        return weights

    def write_weights(
        self, spec: Eagle3Spec, weights: dict[str, Tensor], layout: Layout
    ) -> dict[str, Tensor]:
        return weights | {
            twin: weights[name].clone() for twin, name in _twins(spec).items() if layout == "flat"
        }

    def vllm_features(self, spec: Eagle3Spec) -> dict[str, int]:
        used = {"fc_norm": spec.fc_norm, "norm_output": spec.norm_output}
        used[f"heads of {len(spec.aux_layers)} aux layers"] = len(spec.aux_layers) != 3
        return {name: EXTRA_NORMS for name in used if used[name]}

    def sglang_differences(self, spec: Eagle3Spec, target: TargetSpec) -> list[str]:
        grouped = spec.attention if isinstance(spec.attention, GroupedSpec) else None
        latent = spec.attention if isinstance(spec.attention, LatentSpec) else None
        layers = aux_ids.as_sglang_reads(
            tuple(aux_ids.nested_ids(spec.aux_layers, target.architecture)), target
        )
        cases = {
            "ignores norm_before_residual": spec.norm_before_residual,
            "ignores the q, k and v biases": grouped and grouped.attention_bias,
            "ignores the sliding window without --speculative-draft-window-size": spec.sliding_window,
            "refuses an MLA head of more than one layer": latent and spec.num_hidden_layers > 1,
            "refuses an MLA head without q_lora_rank": latent and not latent.q_lora_rank,
            f"would read the aux layers as {list(layers)}": layers != spec.aux_layers,
            "has no EAGLE-3 for this target": target.model_type == "kimi_linear",
        }
        return [difference for difference, applies in cases.items() if applies]

    def sglang_options(self, spec: Eagle3Spec, k: int) -> dict[str, Any]:
        """One chain of k drafts, as in vLLM."""
        return {
            "--speculative-num-steps": k,
            "--speculative-eagle-topk": 1,
            # SGLang counts the earlier positions, and vLLM the current one too.
            "--speculative-draft-window-size": spec.sliding_window and spec.sliding_window - 1,
        }

    def config_findings(
        self, config: Mapping[str, Any], spec: Eagle3Spec, target: TargetSpec, vllm: Vllm
    ) -> list[Finding]:
        if is_speculators(config):
            message = "SGLang cannot load the speculators layout."
            findings = [Finding("engine_support", "warning", message, "`export` writes the flat one.")]
        else:
            findings = list(aux_ids.misread(config, spec.aux_layers, target))
        theta = config.get("transformer_layer_config", config).get("rope_theta", 10000.0)
        if not vllm.since(LAST_ON_TRANSFORMERS_4 + 1) and theta != spec.rope.rope_theta:
            message = (
                f"On transformers 4, vLLM {vllm.version} would give this head a rope base of {theta:,.0f}, "
                f"and it was trained with {spec.rope.rope_theta:,.0f}."
            )
            fix = "`eagle-train export` writes the key that it reads."
            findings.append(Finding("rope_mismatch", "error", message, fix))
        return findings


def _twins(spec: Eagle3Spec) -> dict[str, str]:
    """The engines give a later layer's first norm different names."""
    later = range(1, spec.num_hidden_layers)
    return {f"layers.{at}.hidden_norm.weight": f"layers.{at}.input_layernorm.weight" for at in later}
