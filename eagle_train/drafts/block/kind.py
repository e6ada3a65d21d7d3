"""DFlash and DSpark as kinds of draft."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from eagle_train.drafts import clues
from eagle_train.drafts.block import design, engines, files, flat, speculators, start, suspects
from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.block.spec import BlockSpec, DFlashSpec, DSparkSpec
from eagle_train.drafts.interface import Kind, Layout, Output
from eagle_train.drafts.layouts import is_speculators
from eagle_train.recipe.model import HeadSettings, Recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Features, Finding, Hyperparameters
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tensors import TargetTensors


class _Block(Kind[BlockSpec]):
    article, head, reads_final_state = "a", BlockHead, True
    spec_class: type[BlockSpec]

    def output(self, spec: BlockSpec) -> Output:
        if spec.latent:
            return Output.ALWAYS_BORROWED
        return Output.BORROWED if spec.draft_vocab_size == spec.vocab_size else Output.OWN

    def design(
        self, settings: HeadSettings, target: TargetSpec, vllm: Vllm, old: BlockSpec | None
    ) -> BlockSpec:
        return design.design(self.spec_class, settings, target, old)

    def new_weights(
        self,
        spec: BlockSpec,
        target: TargetTensors,
        draft_ids: Tensor,
        hyper: Hyperparameters,
        samples: Iterable[Features],
    ) -> dict[str, Tensor]:
        return start.new_weights(spec, target, draft_ids, hyper, samples)

    def recognises(self, config: Mapping[str, Any]) -> bool:
        return self.spec_class.kind in clues.words(config)

    def read_config(self, config: Mapping[str, Any], target: TargetSpec | None, where: str) -> BlockSpec:
        keys = speculators.to_flat(config, where) if is_speculators(config) else config
        return flat.read_config(self.spec_class, keys, where)

    def write_config(self, spec: BlockSpec, layout: Layout, target: str, architecture: str) -> dict[str, Any]:
        return (
            flat.write_config(spec)
            if layout == "flat"
            else speculators.write_config(spec, target, architecture)
        )

    def read_weights(self, spec: BlockSpec, tensors: dict[str, Tensor], where: str) -> dict[str, Tensor]:
        return files.from_file(spec, tensors)

    def write_weights(self, spec: BlockSpec, weights: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        return files.to_file(spec, weights)

    def vllm_features(self, spec: BlockSpec) -> dict[str, int]:
        return engines.vllm_features(spec)

    def serving_findings(
        self, spec: BlockSpec, target: TargetSpec, recipe: Recipe, vllm: Vllm
    ) -> list[Finding]:
        return list(engines.serving_findings(spec, target, recipe, vllm))

    def sglang_differences(self, spec: BlockSpec, target: TargetSpec) -> list[str]:
        return engines.sglang_differences(spec)

    def config_findings(
        self, config: Mapping[str, Any], spec: BlockSpec, target: TargetSpec, vllm: Vllm
    ) -> list[Finding]:
        return list(engines.config_findings(config, spec, vllm))

    def suspects(self, spec: BlockSpec, target: TargetSpec) -> dict[str, dict[Any, BlockSpec]]:
        return suspects.suspects(spec, target)


class DFlash(_Block):
    title, spec_class = "DFlash", DFlashSpec
    side_files: Mapping[str, str] = {files.MASK_FILE: files.MASK}

    def with_files(self, spec: BlockSpec, repository: Repository) -> BlockSpec:
        return replace(spec, own_mask=repository.find(files.MASK_FILE) is not None)

    def read_side_file(self, spec: BlockSpec, path: Path) -> Tensor:
        return files.read_mask(spec, path)

    def write_side_file(self, spec: BlockSpec, weight: Tensor, path: Path) -> None:
        files.write_mask(spec, weight, path)


class DSpark(_Block):
    title, spec_class = "DSpark", DSparkSpec

    def token_rows(self, spec: BlockSpec) -> list[str]:
        return ["markov_head.markov_w2.weight"]

    def sglang_options(self, spec: BlockSpec, k: int) -> dict[str, Any]:
        return {"--speculative-dspark-block-size": k}
