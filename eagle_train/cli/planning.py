"""A plan, worded for a terminal."""

import textwrap
from typing import Any

from eagle_train.cli.show import Result, agreement, findings, sections, table
from eagle_train.outlook import load_line
from eagle_train.units import between, size

STAGES = {"replies": "Replies and states", "branches": "Branches", "training": "Training"}
ACCEPTED = 1 / 3, 2 / 3
"""The shares of drafts for which a speed-up is shown, as examples."""


def _traffic(estimates: Result) -> dict[str, Any]:
    if "steps" not in estimates:
        return {}
    bound, guessed = " at most" * estimates["replies_at_limit"], " (guessed)" * estimates["tokens_guessed"]
    branches = estimates["branch_tokens"]
    if_scarce = ", if the traffic proves scarce" * estimates["replies_at_limit"]
    return {
        "Requests": f"{estimates['requests']:,}",
        "Tokens": f"{estimates['prompt_tokens']:,} in prompts{guessed}, {estimates['reply_tokens']:,}{bound} in replies",
        "Prompts": f"{estimates['distinct_prompt_tokens']:,} tokens with shared prefixes counted once; "
        f"{estimates['longest_prompt']:,} in the longest",
        "Branches": f"up to {branches:,} more tokens from the target{if_scarce} (train.branches)"
        if branches
        else None,
        "Training steps": f"{estimates['steps']:,}",
    }


def _disk(estimates: Result) -> str:
    aside = " at most" * estimates["replies_at_limit"] if "steps" in estimates else ", before any traffic"
    return f"{size(estimates['disk_bytes'])}{aside}; a token's states take {estimates['bytes_per_token']:,} bytes"


def _here(result: Result) -> dict[str, Any]:
    estimates = result["estimates"]
    where = "GPU" if result["has_gpu"] else "process, as this machine has no GPU"
    return {
        "Disk": _disk(estimates),
        "Memory": f"{size(estimates['memory_bytes_per_rank_here'])} to train, in each {where}",
        "For a cluster": "add --gpu, --nproc and --nodes",
    }


def _cluster(result: Result) -> dict[str, Any]:
    cluster = result["cluster"]
    serving, training, memory = cluster["extraction"], cluster["training"], size(cluster["gpu_bytes"])
    fits = {True: "fits the GPUs", False: "DOES NOT FIT"}
    return {
        "Cluster": f"{cluster['gpus']} × {cluster['gpu']}",
        "Extraction": f"{fits[serving['fits']]}: the weights take {size(serving['weight_bytes_per_gpu'])} of {memory} "
        f"on each of {serving['gpus_per_server']} GPUs, and a request may have up to {serving['context']:,} tokens",
        "Training": f"{fits[training['fits']]}: {size(training['bytes_per_gpu'])} of {memory} "
        f"on each of {training['ranks']} GPUs",
        "Disk": f"you must provide {_disk(result['estimates'])}",
        "Network": f"the fewest hours need {size(result['network_bytes_per_second'])}/s from the servers, "
        f"and {size(result['training_bytes_per_second'])}/s to the training GPUs",
    }


def _gain(result: Result) -> dict[str, Any]:
    load, cost, k = result["load"], result["round_cost"], result["k"]
    lengths = (1 + k * share for share in ACCEPTED)
    return {
        "Load": load_line(load),
        "Speed-up": ", ".join(
            f"{length / cost:.2f}× at an acceptance length of {length:.1f}" for length in lengths
        )
        + f" (estimated, for k = {k})",
    }


def _budget(result: Result) -> str:
    streams = result["stages"][-1]["gpus"] > result["cluster"]["training"]["ranks"]
    names = STAGES | ({"training": "Training + servers"} if streams else {})
    rows = [*((names[each["name"]], each["gpus"], each) for each in result["stages"]), ("In all", "", result)]
    lines = [("Estimate", "GPUs", "Hours", "GPU-hours")]
    lines += [
        (name, gpus, between(**each["hours"]), between(**each["gpu_hours"])) for name, gpus, each in rows
    ]
    return "\n".join("{:<20}{:<6}{:<18}{}".format(*line) for line in lines)


def plan(result: Result) -> str:
    estimates, remote = result["estimates"], "cluster" in result
    head = {
        "Target": result["target"],
        "Head": f"{result['kind']}, {estimates['parameters'] / 1e6:,.0f} million parameters",
        "Aux layers": ", ".join(map(str, result["aux_layers"])),
        "Rope": ", ".join(f"{key}={value}" for key, value in result["rope"].items()),
        "Context": f"{result['context']:,} tokens",
    }
    assumed = [
        textwrap.fill(f"- {each}", 110, subsequent_indent="  ", break_on_hyphens=False)
        for each in result["assumptions"]
    ]
    return sections(
        table(head | _traffic(estimates) | agreement(result["prompt_check"])),
        table(_cluster(result) if remote else _here(result)),
        _budget(result) if remote else "",
        table(_gain(result)) if remote else "",
        "\n".join(["This assumes:", *assumed]) if assumed else "",
        findings(result),
        "To start an extraction server yourself (the long word is our vLLM plugin). If it shares no folder "
        f"with the trainer, first set server.states_port:\n{result['extraction_command']}",
        f"To serve the head:\n{result['serve_command']}",
    )
