"""What `distill` and `eval --report` add to their figures, and the page that they write."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eagle_train.assess.report.appraisal import Reply, appraise, decide
from eagle_train.assess.report.page import Coloured, coloured, write_page
from eagle_train.assess.report.speedup import draft_cost
from eagle_train.errors import InputError
from eagle_train.head.spec import HeadSpec
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.commands import serve_command, sglang_command


def _samples(recipe: Recipe, target: TargetSpec, replies: Sequence[Reply], k: int) -> list[Coloured]:
    if not (count := recipe.eval.samples):
        return []
    try:
        tokenizer = Tokenizer(target, recipe.target.trust_remote_code)
    except InputError as error:
        log.warning("The report has no sample replies. %s.", error.cause)
        return []
    return [
        coloured(reply, k, tokenizer.decode) for reply in sorted(replies, key=lambda r: r.scored.key)[:count]
    ]


def write_report(
    page: Path,
    result: dict[str, Any],
    replies: Sequence[Reply],
    recipe: Recipe,
    target: TargetSpec,
    spec: HeadSpec,
    old: Mapping[str, list[int]] | None = None,
) -> dict[str, Any]:
    """`result` has the head's name, its figures and the findings. Returns it with the appraisal added."""
    k, head = result["k"], Repository.at(result["head"])
    recipe = recipe.changed(eval={"k": k})
    result = result | appraise(replies, k, draft_cost(spec, target), old)
    result |= {
        "verdict": decide(result),
        "target": str(target.repository),
        "serve_command": serve_command(recipe, target, head),
        "sglang_command": sglang_command(recipe, target, head, spec.sliding_window),
        "report": str(page),
    }
    write_page(page, result, _samples(recipe, target, replies, k))
    return result
