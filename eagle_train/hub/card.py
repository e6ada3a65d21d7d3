"""The model card, and the config that goes with it. Neither holds traffic or a path of this machine."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCardData

from eagle_train.drafts.config import HeadConfig
from eagle_train.drafts.kinds import kind_of
from eagle_train.engines.command_lines import serve_command, sglang_command
from eagle_train.engines.parallelism import Parallelism
from eagle_train.recipe.model import Recipe
from eagle_train.target.repository import Repository
from eagle_train.target.spec import STREAM_VARIABLE, TargetSpec

TAGS = ["speculative-decoding", "draft-model", "vllm", "sglang", "eagle-train"]
NAMES_THE_TARGET = "target", "name_or_path"
SAFE_FLAGS = "--tool-call-parser", "--reasoning-parser"
SAFE_SWITCHES = "--trust-remote-code", "--enable-auto-tool-choice", "--language-model-only"
SAFE_VARIABLES = (STREAM_VARIABLE,)
"""Beside these and the parallel sizes, a recipe's vLLM flags and variables can hold paths and keys."""


def without_paths(value: Any, base_model: str, key: str = "") -> Any:
    """A config in which each local path has become the target's Hub id, or nothing."""
    if isinstance(value, dict):
        return {name: without_paths(inner, base_model, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_paths(inner, base_model, key) for inner in value]
    if isinstance(value, str) and (
        value.startswith(("~", ".")) or PurePath(value).is_absolute() or value.count("/") > 1
    ):
        return base_model if key in NAMES_THE_TARGET else ""
    return value


def _public(recipe: Recipe, k: int) -> Recipe:
    given = recipe.server.args
    args = Parallelism.of(given).words() + [
        word
        for at, word in enumerate(given)
        if word.partition("=")[0] in SAFE_FLAGS + SAFE_SWITCHES or (at and given[at - 1] in SAFE_FLAGS)
    ]
    env = {name: value for name, value in recipe.server.env.items() if name in SAFE_VARIABLES}
    return Recipe().changed(
        server={"args": args, "env": env},
        eval={"k": k},
        target={"trust_remote_code": recipe.target.trust_remote_code},
    )


def _acceptance(report: Mapping[str, Any] | None) -> str:
    if report is None:
        return "No measurement came with this head. `eagle-train eval` makes one on your own traffic."
    low, high = report["comparison"]["head"]["interval"]
    rates = ", ".join(f"{rate:.3f}" for rate in report["per_position"])
    return (
        f"The acceptance length is **{report['acceptance_length']:.2f}** at k = {report['k']} (95% interval {low:.2f} to "
        f"{high:.2f}), over {report['rounds']:,} rounds of held-out requests, counted as vLLM counts it. By draft "
        f"position: {rates}. The head was trained on its owner's traffic, and other traffic can do much worse."
    )


def write_card(
    repo: Repository,
    config: HeadConfig,
    recipe: Recipe,
    target: TargetSpec,
    base_model: str,
    licence: str | None,
    report: Mapping[str, Any] | None,
) -> str:
    """`base_model` is "" for a target that is not on the Hub."""
    spec, recipe = config.spec, _public(recipe, report["k"] if report else recipe.eval.k)
    name = Repository(base_model or "TARGET") if target.repository.local else target.repository
    target = replace(target, repository=name, overrides=without_paths(target.overrides, base_model))
    differences = kind_of(spec).sglang_differences(spec, target)
    tags = [spec.kind, *(tag for tag in TAGS if not (tag == "sglang" and differences))]
    metadata = ModelCardData(base_model=base_model or None, license=licence, tags=tags)
    facts = {
        "Attention": "MLA" if spec.latent else "Llama-style",
        "Layers": spec.num_hidden_layers,
        "Largest k in training": spec.drafts,
        "Aux layers, as vLLM counts": ", ".join(map(str, spec.aux_layers)),
        "Draft vocabulary": f"{spec.draft_vocab_size:,} of {spec.vocab_size:,} tokens",
        "Rope": f"`{json.dumps(spec.rope.parameters())}`",
        "Context": f"{spec.max_position_embeddings:,} tokens",
        "Longest sample in training": isinstance(config.trained_context, int)
        and f"{config.trained_context:,} tokens",
    }
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {kind_of(spec).title} draft head for {f'`{base_model}`' if base_model else 'a model that is not on the Hub'}",
        "It drafts tokens that the target then verifies, so replies come sooner and stay the target's own.",
        "## Acceptance",
        _acceptance(report),
        "## The head",
        "\n".join(
            ["| | |", "|---|---|", *(f"| {label} | {value} |" for label, value in facts.items() if value)]
        ),
        "## Serving",
        "With vLLM:",
        f"    {serve_command(recipe, target, repo, spec)}",
        "With SGLang:",
        f"    {sglang_command(recipe, target, repo, spec)}",
        *(f"SGLang {difference}." for difference in differences),
    ]
    return "\n\n".join(parts) + "\n"
