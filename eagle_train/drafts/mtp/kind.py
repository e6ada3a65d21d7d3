"""MTP as a kind of draft."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from eagle_train.drafts import clues
from eagle_train.drafts.design import refuse_keys
from eagle_train.drafts.interface import Layout, Output, Shipped
from eagle_train.drafts.mtp import files
from eagle_train.drafts.mtp.families import declared_layers
from eagle_train.drafts.mtp.head import FINAL_NORM, MtpHead
from eagle_train.drafts.mtp.spec import FEEDBACK, MtpSpec, read_config, write_config
from eagle_train.errors import InputError
from eagle_train.recipe.model import HeadSettings
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Finding
from eagle_train.target import overrides
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec

LAST_TO_GUESS = 33
GUESSED = re.compile("eagle-|eagle3|dflash|dspark", re.IGNORECASE)
"""Up to that release, vLLM takes a draft with one of these in its path for that kind, though `method` is `mtp`."""
OTHER_KINDS_KEYS = tuple(
    key
    for key in HeadSettings.model_fields
    if key not in ("kind", "init", "attention", "draft_vocab_size", "rope")
)


class Mtp(Shipped[MtpSpec]):
    title, article, head = "MTP", "an", MtpHead
    reads_final_state, final_norm = True, FINAL_NORM

    def declared(self, config: Mapping[str, Any]) -> bool:
        return bool(declared_layers(overrides.levels(dict(config))[0]))

    def recognises(self, config: Mapping[str, Any]) -> bool:
        labels = clues.labels(config)
        return "eagle" not in labels and (self.declared(config) or "mtp" in labels or "nextn" in labels)

    def output(self, spec: MtpSpec) -> Output:
        return Output.ALWAYS_BORROWED

    def design(self, settings: HeadSettings, target: TargetSpec, vllm: Vllm, old: MtpSpec | None) -> MtpSpec:
        """The layer gets the target's rope and context, with any overrides."""
        refuse_keys(settings, OTHER_KINDS_KEYS, MtpSpec.kind)
        if isinstance(settings.rope, dict) or settings.attention not in (
            None,
            "mla" if target.latent else "llama",
        ):
            raise InputError(
                "An MTP layer has the target's rope and attention",
                "Leave head.rope and head.attention unset.",
            )
        config = overrides.apply(target.config, target.overrides)
        spec = read_config(config, target, f"The target {target.repository}")
        return self.as_served(replace(spec, normed_feedback=old.normed_feedback) if old else spec, vllm)

    def as_served(self, spec: MtpSpec, vllm: Vllm) -> MtpSpec:
        since = spec.family.unnormed_before
        return replace(spec, normed_feedback=vllm.since(since)) if since and vllm.release else spec

    def read_config(self, config: Mapping[str, Any], target: TargetSpec | None, where: str) -> MtpSpec:
        return read_config(config, target, where)

    def write_config(self, spec: MtpSpec, layout: Layout, target: str, architecture: str) -> dict[str, Any]:
        if layout != "flat":
            raise InputError("An MTP layer has only the flat layout", "Leave out --layout.")
        return write_config(spec)

    def takes(self, spec: MtpSpec, key: str) -> bool:
        return files.belongs(spec, key)

    def is_among(self, spec: MtpSpec, keys: Iterable[str]) -> bool:
        return any(files.is_own(spec, key) for key in keys)

    def read_weights(self, spec: MtpSpec, tensors: dict[str, Tensor], where: str) -> dict[str, Tensor]:
        return files.read_weights(spec, tensors, where)

    def write_over(
        self, spec: MtpSpec, stored: Mapping[str, Tensor], trained: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return files.write_over(spec, stored, trained)

    def sglang_differences(self, spec: MtpSpec, target: TargetSpec) -> list[str]:
        return ["has not been checked with an MTP layer"]

    def sglang_options(self, spec: MtpSpec, k: int) -> dict[str, Any]:
        return {
            "--speculative-algorithm": "EAGLE",
            "--speculative-num-steps": k,
            "--speculative-eagle-topk": 1,
        }

    def place_findings(self, head: Repository, vllm: Vllm) -> list[Finding]:
        if not (word := GUESSED.search(head.name)) or (vllm.release or 0) > LAST_TO_GUESS:
            return []
        message = f"Up to 0.{LAST_TO_GUESS}, vLLM takes an MTP layer for another kind if its path has {word[0]!r} in it."
        fix = "Serve it from a path without that."
        return [Finding("engine_support", "error" if vllm.release else "warning", message, fix)]

    def config_findings(
        self, config: Mapping[str, Any], spec: MtpSpec, target: TargetSpec, vllm: Vllm
    ) -> list[Finding]:
        if not (since := spec.family.unnormed_before):
            return []
        message = f"vLLM changed this layer's later steps in 0.{since}"
        if vllm.release is None:
            message += (
                f", and the figures are for releases {'since' if spec.normed_feedback else 'before'} then."
            )
            return [Finding("engine_support", "info", message, "For another, set server.vllm_version.")]
        tuned = (config.get("eagle_train") or {}).get("target_mark")
        if tuned and config.get(FEEDBACK) != vllm.since(since):
            message += f", and the layer was fine-tuned for the other way than that of vLLM {vllm.version}."
            fix = "Fine-tune it again, with server.vllm_version set."
            return [Finding("engine_support", "warning", message, fix)]
        return []
