"""Commands for before a run: `plan` and `recipes`."""

from pathlib import Path
from typing import Annotated

import typer

import eagle_train
from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import Debug, Json, Set, execute


def plan(
    recipe: o.RecipeArgument = None,
    target: o.Target = None,
    traffic: o.Traffic = None,
    init: o.Init = None,
    out: Annotated[
        Path, typer.Option("--out", metavar="RUN", help="Where the run would go. Nothing is written.")
    ] = Path(),
    sample: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="Have the target answer N requests, to measure its replies."),
    ] = 0,
    server: o.Server = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    epochs: o.Epochs = None,
    nproc: o.Nproc = None,
    k: o.Drafts = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show the head that distill would make, the vLLM commands, and the disk and memory needed."""

    def action() -> show.Result:
        flags = o.options(
            assignments,
            overrides,
            trust,
            target=target,
            init=init,
            server=server,
            limit=limit,
            max_tokens=max_tokens,
            temperature=temperature,
            epochs=epochs,
            nproc=nproc,
            k=k,
        )
        return eagle_train.plan(recipe, traffic=traffic or [], out=out, sample=sample, **flags)

    execute(action, show.plan, as_json, debug)


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A recipe to print.")] = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """List the built-in recipes, or print one to edit."""
    words = (
        (lambda result: result["text"].rstrip()) if name else (lambda result: show.table(result["recipes"]))
    )
    execute(lambda: eagle_train.recipes(name), words, as_json, debug)
