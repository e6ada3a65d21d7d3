"""How vLLM samples for a request that leaves a setting out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.files import read_json
from eagle_train.recipe import flags
from eagle_train.records import Sampling

FILTERS = "top_p", "top_k", "min_p", "repetition_penalty"
KEYS = "temperature", *FILTERS, "presence_penalty", "frequency_penalty", "max_new_tokens"


def generation_source(args: Sequence[str]) -> str:
    return flags.value_of(args, "--generation-config") or "auto"


def unreadable_source(args: Sequence[str]) -> bool:
    """Whether the flags name a folder that only the server has. The target's own config then stands in."""
    source = generation_source(args)
    return source not in ("auto", "vllm") and not os.access(Path(source, "generation_config.json"), os.R_OK)


def server_defaults(generation: Mapping[str, Any], args: Sequence[str] = ()) -> Sampling:
    """From the target's generation config and the server's flags. vLLM never reads `do_sample`."""
    source = generation_source(args)
    if source == "vllm":
        generation = {}
    elif source != "auto" and not unreadable_source(args):
        generation = read_json(Path(source, "generation_config.json"), "Correct the file.")
    generation = {**generation, **flags.object_of(args, "--override-generation-config")}
    given = {key: generation[key] for key in KEYS if generation.get(key) is not None}
    if odd := [key for key, value in given.items() if type(value) not in (int, float)]:
        raise InputError(
            f"The target's default {odd[0]} is not a number",
            "Correct generation_config.json, or server.args.",
        )
    limit = given.pop("max_new_tokens", None)
    return Sampling(**{"temperature": 1.0, **given, "max_tokens": limit})


def greedy_defaults(generation: Mapping[str, Any]) -> Sampling:
    """Greedy, unless the config asks for sampling. `generate` has these, and so had runs that record none."""
    samples = generation.get("do_sample", "temperature" in generation)
    return Sampling(
        temperature=generation.get("temperature", 1.0) if samples else 0.0,
        **{key: generation.get(key) for key in FILTERS},
    )
