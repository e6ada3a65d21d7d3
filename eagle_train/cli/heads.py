"""Commands that take a finished head."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import eagle_train
from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import Debug, Json, Set, execute


class Layout(StrEnum):
    flat = "flat"
    speculators = "speculators"


def evaluate(
    head: o.Head,
    target: o.Target = None,
    traffic: o.Traffic = None,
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
        return eagle_train.evaluate(head, traffic=traffic or [], recipe=recipe, from_run=from_run, **flags)

    execute(action, show.evaluation, as_json, debug)


def verify(
    head: o.Head,
    target: o.Target = None,
    config_only: Annotated[bool, typer.Option("--config-only", help="Read only the two configs.")] = False,
    max_model_len: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The context at which you serve.")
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
            traffic=traffic or [],
            recipe=recipe,
            **flags,
        )

    execute(action, show.verification, as_json, debug)


def generate(
    head: o.Head,
    prompt: Annotated[str, typer.Option("--prompt", metavar="TEXT", help="The user's message.")],
    target: o.Target = None,
    k: o.Drafts = None,
    recipe: o.RecipeOption = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Answer one prompt by speculative decoding."""

    def action() -> show.Result:
        flags = o.options(
            assignments, overrides, trust, target=target, max_tokens=max_tokens, temperature=temperature, k=k
        )
        return eagle_train.generate(head, prompt=prompt, recipe=recipe, **flags)

    execute(
        action,
        lambda result: show.sections(result["text"], show.table(show.acceptance(result))),
        as_json,
        debug,
    )


def export(
    head: o.Head,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder.")],
    layout: Annotated[Layout, typer.Option(help="Both engines load the flat one.")] = Layout.flat,
    target: o.Target = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Write any EAGLE-3 head again, in the flat or the speculators layout."""
    words = "Wrote {head} in the {layout} layout, with the aux layers {aux_layers}.".format_map
    execute(
        lambda: eagle_train.export(head, out=out, layout=layout.value, target=target), words, as_json, debug
    )
