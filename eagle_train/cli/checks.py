"""Commands that measure or check a head."""

from pathlib import Path
from typing import Annotated

import typer

import eagle_train
from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import Debug, Json, Set, execute


def evaluate(
    head: o.Head,
    target: o.Target = None,
    traffic: o.Traffic = None,
    k: o.Drafts = None,
    server: o.Server = None,
    from_run: o.From = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write this HTML report.")] = None,
    recipe: o.RecipeOption = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Measure a head's acceptance on some traffic, counting rounds as vLLM does."""

    def action() -> show.Result:
        flags = o.options(
            assignments,
            overrides,
            trust,
            target=target,
            server=server,
            limit=limit,
            max_tokens=max_tokens,
            temperature=temperature,
            k=k,
        )
        return eagle_train.evaluate(
            head, traffic=traffic or [], recipe=recipe, from_run=from_run, report=report, **flags
        )

    execute(action, show.evaluation, as_json, debug)


def verify(
    head: o.Head,
    target: o.Target = None,
    config_only: Annotated[bool, typer.Option("--config-only", help="Read only the two configs.")] = False,
    max_model_len: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The context at which you serve.")
    ] = None,
    draft_max_model_len: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Any max_model_len in your --speculative-config.")
    ] = None,
    server: o.Server = None,
    traffic: o.Traffic = None,
    k: o.Drafts = None,
    recipe: o.RecipeOption = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Check that a head is safe to serve with this target. Exits with 1 on an error."""

    def action() -> show.Result:
        flags = o.options(assignments, overrides, trust, target=target, server=server, k=k)
        return eagle_train.verify(
            head,
            config_only=config_only,
            max_model_len=max_model_len,
            draft_max_model_len=draft_max_model_len,
            traffic=traffic or [],
            recipe=recipe,
            **flags,
        )

    execute(action, show.verification, as_json, debug)


def diagnose(
    head: Annotated[str | None, typer.Argument(metavar="HEAD", help="A head's folder or Hub id.")] = None,
    target: o.Target = None,
    traffic: o.Traffic = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="LOG_OR_URL", help="A vLLM or SGLang log, or the server's URL.")
    ] = None,
    k: o.Drafts = None,
    server: o.Server = None,
    from_run: o.From = None,
    recipe: o.RecipeOption = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Say why acceptance is low, by experiment or from a server's metrics. Exits with 1 on an error."""

    def action() -> show.Result:
        flags = o.options(
            assignments,
            overrides,
            trust,
            target=target,
            server=server,
            limit=limit,
            max_tokens=max_tokens,
            temperature=temperature,
            k=k,
        )
        return eagle_train.diagnose(
            head, traffic=traffic or [], metrics=metrics, recipe=recipe, from_run=from_run, **flags
        )

    execute(action, show.diagnosis, as_json, debug)
