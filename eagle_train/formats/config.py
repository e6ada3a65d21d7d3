"""A head folder's `config.json`, in either layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from eagle_train.errors import HeadError, InputError
from eagle_train.files import check_version
from eagle_train.formats import aux_ids, flat, speculators
from eagle_train.formats.vllm_versions import LAST_ON_TRANSFORMERS_4, Vllm
from eagle_train.head.spec import HeadSpec
from eagle_train.records import Finding
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec

HEAD_VERSION = 1
Layout = Literal["flat", "speculators"]


@dataclass(frozen=True)
class HeadConfig:
    spec: HeadSpec
    target: str
    """The target's name, or "" if it is not known."""
    target_architecture: str
    trained_context: int | None = None
    """The longest sample in training, where that is known."""
    target_mark: str | None = None
    """That of the checkpoint on which it was last trained, where that is known."""

    @classmethod
    def for_target(cls, spec: HeadSpec, target: TargetSpec) -> "HeadConfig":
        return cls(spec, target.repository.name, target.architecture)

    def as_json(self, layout: Layout = "flat") -> dict[str, Any]:
        config = flat.write_config(self.spec, self.target_architecture)
        if layout == "speculators":
            if not self.target:
                raise InputError(
                    "The speculators layout names the target, and this head does not", "Pass --target."
                )
            config = speculators.from_flat(config, self.target, self.target_architecture)
        notes = {
            "target": self.target,
            "target_architecture": self.target_architecture,
            "trained_context": self.trained_context,
            "target_mark": self.target_mark,
        }
        return config | {"eagle_train": {"version": HEAD_VERSION, **notes}}


def read_head_config(source: str | Path, target: TargetSpec | None) -> HeadConfig:
    """With a target, also check that the head fits it."""
    repository = Repository.at(source)
    config, where = repository.json("config.json"), f"The head {repository}"
    flat.refuse_other_drafts(config, where)
    notes = config.get("eagle_train") or {"version": HEAD_VERSION}
    check_version(repository.require("config.json"), notes.get("version"), HEAD_VERSION)
    name, architecture = notes.get("target", ""), notes.get("target_architecture", "")
    if speculators.is_speculators(config):
        (name, architecture), config = speculators.verifier(config), speculators.to_flat(config)
    spec = flat.read_config(config, target, where)
    if target is not None:
        check_fit(spec, target, where)
        name, architecture = target.repository.name, target.architecture
    return HeadConfig(spec, name, architecture, notes.get("trained_context"), notes.get("target_mark"))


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
    layers, last = spec.aux_layers, target.num_hidden_layers - 1
    if len(set(layers)) < len(layers) or layers[0] < 1 or layers[-1] > last:
        raise HeadError(
            f"{where} takes the aux layers {list(layers)}, and {target.repository} offers 1 to {last}",
            "Use distinct layers in that range (head.aux_layers), or a head that was made for this target.",
            "aux_layers",
        )


def served_rope_findings(source: str | Path, spec: HeadSpec, vllm: Vllm) -> list[Finding]:
    """Where a vLLM that runs on transformers 4 would read another base from this very file."""
    if vllm.release is None or vllm.release > LAST_ON_TRANSFORMERS_4:
        return []
    config = Repository.at(source).json("config.json")
    theta = config.get("transformer_layer_config", config).get("rope_theta", 10000.0)
    if theta == spec.rope.rope_theta:
        return []
    message = (
        f"On transformers 4, vLLM {vllm.version} would give this head a rope base of {theta:,.0f}, "
        f"and it was trained with {spec.rope.rope_theta:,.0f}."
    )
    return [Finding("rope_mismatch", "error", message, "`eagle-train export` writes the key that it reads.")]


def served_aux_findings(source: str | Path, spec: HeadSpec, target: TargetSpec) -> list[Finding]:
    """Where an engine would take other layers from this very file than those that the head was trained on."""
    config = Repository.at(source).json("config.json")
    if speculators.is_speculators(config):
        return [
            Finding(
                "engine_support",
                "warning",
                "SGLang cannot load the speculators layout.",
                "`export` writes the flat one.",
            )
        ]
    fix = "`eagle-train export` writes the key that each engine reads."
    return [
        Finding(
            "aux_layers",
            "error" if engine == "vLLM" else "warning",
            f"{engine} would feed this head the layers {list(layers)}, and it was trained on {list(spec.aux_layers)}.",
            fix,
        )
        for engine, layers in aux_ids.as_engines_read(config, target).items()
        if layers != spec.aux_layers
    ]
