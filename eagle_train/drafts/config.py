"""What a head is: read from its `config.json`, or designed from a recipe."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle_train.drafts import vocabulary
from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.interface import Layout
from eagle_train.drafts.kinds import KINDS, SHIPPED, kind_in, kind_of
from eagle_train.drafts.layouts import is_speculators, section
from eagle_train.errors import HeadError, InputError
from eagle_train.files import check_version
from eagle_train.progress import log
from eagle_train.recipe.model import HeadSettings, Recipe
from eagle_train.recipe.vllm import RECENT, Vllm
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec

HEAD_VERSION = 1
NGRAM = "ngram"
"""The draft that needs no head."""


@dataclass(frozen=True)
class HeadConfig:
    spec: HeadSpec
    target: str
    """The target's name, or "" if it is not known."""
    target_architecture: str
    trained_context: int | None = None
    """The longest sample in training, where that is known."""
    target_digest: str | None = None
    """That of the checkpoint on which it was last trained, where that is known."""

    @classmethod
    def for_target(cls, spec: HeadSpec, target: TargetSpec) -> "HeadConfig":
        return cls(spec, target.repository.name, target.architecture)

    def as_json(self, layout: Layout = "flat") -> dict[str, Any]:
        if layout == "speculators" and not self.target:
            raise InputError(
                "The speculators layout names the target, and this head does not", "Pass --target."
            )
        config = kind_of(self.spec).write_config(self.spec, layout, self.target, self.target_architecture)
        notes = {
            "target": self.target,
            "target_architecture": self.target_architecture,
            "trained_context": self.trained_context,
            "target_mark": self.target_digest,
        }
        return config | {"eagle_train": {"version": HEAD_VERSION, **notes}}


def _is_word(source: str | Path, words: Container[str]) -> bool:
    """A head's folder of that name comes first."""
    return source in words and not Path(source, "config.json").exists()


def names_shipped(source: str | Path) -> bool:
    return _is_word(source, SHIPPED)


def names_ngram(source: str | Path) -> bool:
    return _is_word(source, [NGRAM])


def locate(source: str | Path | Repository, target: TargetSpec | None) -> Repository:
    """Where a head's files are."""
    if isinstance(source, Repository):
        return source
    if not names_shipped(source):
        return Repository.at(source)
    if target is None:
        raise InputError(f"`{source}` means a layer of the target, and no target was named", "Pass --target.")
    if not (kind := SHIPPED[str(source)]).declared(target.config):
        cause = f"The config of {target.repository} declares no {kind.title} layer"
        raise InputError(cause, "Use a draft of another kind.")
    return target.repository


def read_head_config(
    source: str | Path | Repository, target: TargetSpec | None, vllm: Vllm = RECENT
) -> HeadConfig:
    """With a target, also check that the head fits it. `vllm` is the one that serves it."""
    repository = locate(source, target)
    config, where = repository.json("config.json"), f"The head {repository}"
    kind = kind_in(config, where)
    notes = section(config, "eagle_train", where) or {"version": HEAD_VERSION}
    check_version(repository.require("config.json"), notes.get("version"), HEAD_VERSION)
    name, architecture = notes.get("target", ""), notes.get("target_architecture", "")
    if not isinstance(notes.get("trained_context"), int | None):
        raise InputError(f"{where}: trained_context is not a whole number", "Correct config.json.")
    if is_speculators(config):
        verifier = section(section(config, "speculators_config", where), "verifier", where)
        if not isinstance(classes := verifier.get("architectures") or [""], list):
            raise InputError(f"{where}: the verifier's architectures are not a list", "Correct config.json.")
        name, architecture = verifier.get("name_or_path") or "", classes[0]
    spec = kind.as_served(kind.with_files(kind.read_config(config, target, where), repository), vllm)
    if target is not None:
        check_fit(spec, target, where)
        name, architecture = target.repository.name, target.architecture
    return HeadConfig(
        spec, str(name or ""), str(architecture or ""), notes.get("trained_context"), notes.get("target_mark")
    )


def check_fit(spec: HeadSpec, target: TargetSpec, where: str) -> None:
    if (spec.target_hidden_size, spec.vocab_size) != (target.hidden_size, target.vocab_size):
        raise HeadError(
            (
                f"{where} is for a target of width {spec.target_hidden_size} with {spec.vocab_size} tokens, "
                f"and {target.repository} has width {target.hidden_size} and {target.vocab_size} tokens"
            ),
            "Use a head that was made for this target.",
            "wrong_target",
        )
    layers, last = spec.aux_layers, target.num_hidden_layers - (not kind_of(spec).reads_final_state)
    if len(set(layers)) < len(layers) or layers[0] < 1 or layers[-1] > last:
        raise HeadError(
            f"{where} takes the aux layers {list(layers)}, and {target.repository} offers 1 to {last}",
            "Use distinct layers in that range (head.aux_layers), or a head that was made for this target.",
            "aux_layers",
        )


def with_origin(recipe: Recipe) -> Recipe:
    """A kind that ships with the target starts from there."""
    if recipe.head.init or (kind := recipe.head.kind) not in SHIPPED:
        return recipe
    return recipe.changed(head={"init": kind if names_shipped(kind) else recipe.target.model})


def design_head(settings: HeadSettings, target: TargetSpec, vllm: Vllm = RECENT) -> HeadSpec:
    """An automatic vocabulary stands at its largest, until the replies are known."""
    if settings.kind not in KINDS:
        raise InputError(f"head.kind cannot be {settings.kind!r}", f"It must be {' or '.join(KINDS)}.")
    old = read_head_config(settings.init, target).spec if settings.init else None
    kind = kind_of(old) if old else KINDS[settings.kind]
    if old and old.kind != settings.kind and "kind" in settings.model_fields_set:
        raise InputError(
            f"head.kind is {settings.kind}, and the head to continue is {kind.article} {kind.title} head",
            "Leave head.kind unset, or train a new head without --init.",
        )
    spec = vocabulary.sized(kind.design(settings, target, vllm, old), settings, target.vocab_size)
    if isinstance(wanted := settings.draft_vocab_size, int) and wanted < spec.draft_vocab_size:
        log.warning(
            "head.draft_vocab_size is not used: vLLM gives this head the target's whole output layer."
        )
    check_fit(spec, target, "The head")
    return spec
