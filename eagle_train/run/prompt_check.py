"""Set our rendering of prompts beside the ids, or the counts of tokens, that a log has from the server."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from eagle_train.recipe import flags
from eagle_train.recipe.model import Recipe
from eagle_train.records import Finding
from eagle_train.target.tokenizer import TemplateError
from eagle_train.teacher.jobs import Renderer, prompt_of
from eagle_train.teacher.served.http import Fault
from eagle_train.teacher.served.renderer import ServerRenderer
from eagle_train.traffic import Traffic

MOST_REQUESTS, MOST_TOKENS = 200, 2_000_000
LOW_SHARE = 0.9
_VARIANT = re.compile(r"(?:[-_.](?:fp8|nvfp4|mxfp4|awq|gptq|int[48]|bf16))+\Z")


@dataclass(frozen=True)
class _Pair:
    agrees: bool
    surplus: int
    """How many more tokens the server saw."""
    same_tokenizer: bool


def _short(name: str) -> str:
    """Gateways put a provider in front, and a quantised checkpoint has its base's template."""
    name = name.partition("/snapshots/")[0].partition("@")[0].rstrip("/").lower()
    return _VARIANT.sub("", re.split(r"/|--", name)[-1])


def _pairs(traffic: Traffic, renderer: Renderer, recipe: Recipe) -> Iterator[tuple[str, _Pair]]:
    tokens = 0
    for count, request in enumerate(traffic.with_logged_prompts()):
        if count == MOST_REQUESTS or tokens > MOST_TOKENS:
            return
        with suppress(TemplateError, Fault):  # The teacher will skip such a request, and say why.
            ours, logged = prompt_of(request, renderer, recipe.generate), request.logged_prompt or 0
            tokens += len(ours)
            if isinstance(logged, int):
                pair = _Pair(len(ours) == logged, logged - len(ours), False)
            else:
                shared = len(set(ours) & set(logged)) > len(set(ours)) / 2
                pair = _Pair(ours == logged, len(logged) - len(ours), shared)
            yield _short(request.model or ""), pair


def check_prompts(traffic: Traffic, renderer: Renderer, recipe: Recipe) -> dict[str, Any] | None:
    """On a random sample. Another model's counts say nothing, so a logged name must be the target's, or else
    most of its requests must show that it is an alias. None where the log has no counts."""
    served = renderer.server.model if isinstance(renderer, ServerRenderer) else None
    known = recipe.target.model, flags.value_of(recipe.server.args, "--served-model-name"), served
    names = {"", *(_short(name or "") for name in known)}
    by_model: dict[str, list[_Pair]] = defaultdict(list)
    for model, pair in _pairs(traffic, renderer, recipe):
        by_model[model].append(pair)
    pairs = [
        pair
        for model, its in by_model.items()
        if model in names or sum(each.agrees or each.same_tokenizer for each in its) > len(its) / 2
        for pair in its
    ]
    surplus = [pair.surplus for pair in pairs if not pair.agrees]
    check = {
        "compared": len(pairs),
        "agreed": len(pairs) - len(surplus),
        "share": 1 - len(surplus) / len(pairs) if pairs else None,
        "median_surplus": round(median(surplus)) if surplus else 0,
        "other_models": sum(map(len, by_model.values())) - len(pairs),
    }
    return check if by_model else None


def prompt_findings(check: dict[str, Any] | None) -> list[Finding]:
    if not check or (check["compared"] and check["share"] >= LOW_SHARE):
        return []
    if not check["compared"]:
        message = (
            "The log's token counts are not under the target's name and do not fit it, so they prove nothing."
        )
        fix = "If that model is the target, add its name to server.extra_args as --served-model-name."
        return [Finding("prompts_unchecked", "info", message, fix)]
    surplus = check["median_surplus"]
    how = (
        f"typically {abs(surplus):,} tokens {'longer' if surplus > 0 else 'shorter'}"
        if surplus
        else "as long"
    )
    message = (
        f"Only {check['agreed']} of {check['compared']} sampled prompts are rendered as the log says that they "
        f"were served. Where they differ, the served ones were {how}."
    )
    fix = (
        "Use a log with the system prompt and tools, give the server's template switches in "
        "generate.chat_template_kwargs, or pass a --server with production's flags. A date in the template also differs."
    )
    return [Finding("template_mismatch", "warning", message, fix)]
