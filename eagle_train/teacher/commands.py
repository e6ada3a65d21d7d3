"""The vLLM command lines that we start or print."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from eagle_train.recipe.model import Recipe
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec

CONNECTOR_FOLDER = Path(__file__).parent / "plugin"
SECRET, HIDDEN = re.compile(r"(key|token|secret|password)$", re.IGNORECASE), "YOUR_SECRET"


def base_arguments(recipe: Recipe, target: TargetSpec) -> list[str]:
    command, repository = recipe.server.command, target.repository
    arguments = [*command, *([] if command[-1] == "serve" else ["--model"]), repository.name]
    if repository.revision:
        arguments += ["--revision", repository.revision]
    if target.overrides:
        arguments += ["--hf-overrides", json.dumps(target.overrides)]
    if recipe.target.trust_remote_code and "--trust-remote-code" not in recipe.server.args:
        arguments.append("--trust-remote-code")
    return arguments + recipe.server.args


def shell_line(environment: Mapping[str, str], arguments: Sequence[str]) -> str:
    assignments = [f"{name}={value}" for name, value in environment.items()]
    return shlex.join(["env", *assignments, *arguments] if assignments else arguments)


def _without_secrets(arguments: Sequence[str]) -> list[str]:
    words, hiding = [], False
    for word in arguments:
        if word.startswith("--"):
            flag, equals, _ = word.partition("=")
            hiding = bool(SECRET.search(flag))
            words.append(f"{flag}={HIDDEN}" if hiding and equals else word)
        else:
            words.append(HIDDEN if hiding else word)
    return words


def serve_command(recipe: Recipe, target: TargetSpec, head: Repository) -> str:
    """It goes into reports, so the recipe's keys are left for the user to fill in."""
    speculation = {"method": "eagle3", "model": head.name, "num_speculative_tokens": recipe.eval.k}
    speculation |= {"revision": head.revision} if head.revision else {}
    environment = {
        name: HIDDEN if SECRET.search(name) else value for name, value in recipe.server.env.items()
    }
    arguments = _without_secrets(base_arguments(recipe, target))
    return shell_line(environment, [*arguments, "--speculative-config", json.dumps(speculation)])


def sglang_command(recipe: Recipe, target: TargetSpec, head: Repository, window: int | None) -> str:
    """One chain of k drafts, as in vLLM. Of the recipe's vLLM flags, only two have a twin here."""
    k, given = recipe.eval.k, recipe.server.args
    flags = {
        "--model-path": target.repository.name,
        "--revision": target.repository.revision,
        "--json-model-override-args": target.overrides and json.dumps(target.overrides),
        "--tp-size": dict(pairwise(given)).get("--tensor-parallel-size"),
        "--speculative-algorithm": "EAGLE3",
        "--speculative-draft-model-path": head.name,
        "--speculative-draft-model-revision": head.revision,
        "--speculative-num-steps": k,
        "--speculative-eagle-topk": 1,
        "--speculative-num-draft-tokens": k + 1,
        "--speculative-draft-window-size": window,
    }
    arguments = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    trust = recipe.target.trust_remote_code or "--trust-remote-code" in given
    return shlex.join(["python", "-m", "sglang.launch_server", *arguments, *["--trust-remote-code"] * trust])


def extraction_command(
    recipe: Recipe, target: TargetSpec, aux_layers: Sequence[int], folder: Path | str
) -> tuple[dict[str, str], list[str]]:
    """The variables and arguments for a server that also writes each request's states to `folder`."""
    final = target.emits_final_state if recipe.server.top_logprobs is None else not recipe.server.top_logprobs
    layers = [*aux_layers, *[target.num_hidden_layers] * final]
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    transfer = {
        "kv_connector": "ChunkedStatesConnector",
        "kv_connector_module_path": "eagle_train_connector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    search_path = [str(CONNECTOR_FOLDER), *filter(None, [recipe.server.env.get("PYTHONPATH")])]
    flags = ["--speculative-config", json.dumps(speculation), "--kv-transfer-config", json.dumps(transfer)]
    return recipe.server.env | {"PYTHONPATH": ":".join(search_path)}, base_arguments(recipe, target) + flags
