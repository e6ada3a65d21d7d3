"""What a kind of draft supplies, beside its `Head`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor

from eagle_train.drafts.base import Head, HeadSpec
from eagle_train.recipe.model import HeadSettings, Recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Features, Finding, Hyperparameters
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tensors import TargetTensors

Layout = Literal["flat", "speculators"]
Spec = TypeVar("Spec", bound=HeadSpec)


class Output(Enum):
    """Where the engines get a head's output layer."""

    OWN = auto()
    BORROWED = auto()
    """From the target, though vLLM would prefer one in the file."""
    ALWAYS_BORROWED = auto()
    """From the target, whatever the file holds."""


class Kind(ABC, Generic[Spec]):
    title: str
    article: str
    head: type[Head]
    reads_final_state = False
    """Whether `aux_layers` may name the target's last layer."""
    final_norm: str | None = None
    """The parameter that gets the target's final norm, if it has one. That state is stored before the norm."""
    speculators_needs_embedding = False
    """Whether that package leaves an absent embedding random."""
    side_files: Mapping[str, str] = {}
    """Files that its folder may have, each with the name of the one weight in it."""

    def output(self, spec: Spec) -> Output:
        return Output.OWN

    def token_rows(self, spec: Spec) -> list[str]:
        """The weights, beside the output layer, that have a row for each token of the draft vocabulary."""
        return []

    @abstractmethod
    def design(self, settings: HeadSettings, target: TargetSpec, vllm: Vllm, old: Spec | None) -> Spec:
        """A new head with the whole vocabulary, or what `old` becomes when it is continued."""

    @abstractmethod
    def new_weights(
        self,
        spec: Spec,
        target: TargetTensors,
        draft_ids: Tensor,
        hyper: Hyperparameters,
        samples: Iterable[Features],
    ) -> dict[str, Tensor]:
        """`samples` is a spread of the training split. It costs nothing unless it is read."""

    @abstractmethod
    def recognises(self, config: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def read_config(self, config: Mapping[str, Any], target: TargetSpec | None, where: str) -> Spec: ...

    @abstractmethod
    def write_config(self, spec: Spec, layout: Layout, target: str, architecture: str) -> dict[str, Any]: ...

    def config_needs_target(self, spec: Spec) -> bool:
        """Whether the ids of its aux layers are written by a rule that depends on the target's class."""
        return False

    def as_served(self, spec: Spec, vllm: Vllm) -> Spec:
        """Where releases of vLLM differ in its arithmetic."""
        return spec

    def takes(self, spec: Spec, key: str) -> bool:
        """Whether a file's tensor is to be read. Trainers leave some in their files that the engines skip."""
        return not any(part in key for part in ("verifier_", "rotary_emb."))

    def read_weights(self, spec: Spec, tensors: dict[str, Tensor], where: str) -> dict[str, Tensor]:
        """A file's tensors, under the names of the head's parameters."""
        return tensors

    def write_weights(self, spec: Spec, weights: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        return weights

    def suspects(self, spec: Spec, target: TargetSpec) -> dict[str, dict[Any, Spec]]:
        """For `diagnose`, beside the aux layers and the rope: keys of `config.json` that can be wrong while every
        tensor fits. Each has other values to try, and the head that each of those gives."""
        return {}

    def with_files(self, spec: Spec, repository: Repository) -> Spec:
        """With what only the files beside `config.json` tell."""
        return spec

    def read_side_file(self, spec: Spec, path: Path) -> Tensor:
        raise NotImplementedError

    def write_side_file(self, spec: Spec, weight: Tensor, path: Path) -> None:
        raise NotImplementedError

    def vllm_features(self, spec: Spec) -> dict[str, int]:
        """What the head uses that not every vLLM has, each with its first release."""
        return {}

    def serving_findings(self, spec: Spec, target: TargetSpec, recipe: Recipe, vllm: Vllm) -> list[Finding]:
        """Where the recipe's serve command would not suit the head."""
        return []

    def sglang_differences(self, spec: Spec, target: TargetSpec) -> list[str]:
        """Where SGLang would not serve it as it was trained, as phrases that follow that name."""
        return []

    def sglang_options(self, spec: Spec, k: int) -> dict[str, Any]:
        return {}

    def config_findings(
        self, config: Mapping[str, Any], spec: Spec, target: TargetSpec, vllm: Vllm
    ) -> list[Finding]:
        """Where an engine would read another head than `spec` from this very `config.json`."""
        return []

    def place_findings(self, head: Repository, vllm: Vllm) -> list[Finding]:
        """Where an engine would misread the head because of where it lies."""
        return []


class Shipped(Kind[Spec]):
    """A kind that comes in the target's checkpoint. That checkpoint is then a head too, and the kind's name means it.

    Such a head is only ever continued, and the engines hand it its state without aux layers.
    """

    @abstractmethod
    def declared(self, config: Mapping[str, Any]) -> bool:
        """Whether a target's config tells of one."""

    @abstractmethod
    def is_among(self, spec: Spec, keys: Iterable[str]) -> bool:
        """Whether a checkpoint with these tensors has it. Some quantized copies leave it out."""

    @abstractmethod
    def write_over(
        self, spec: Spec, stored: Mapping[str, Tensor], trained: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The tensors that it was read from, with the trained weights in their form."""

    def new_weights(self, *_: Any) -> dict[str, Tensor]:
        raise NotImplementedError
