"""`distill`, the commands that stop after one of its stages, and `forget`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import eagle_train
from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import Debug, Json, Set, execute

STAGES = {
    "distill": "Turn traffic into a head, and measure it. The same command resumes a run.",
    "regenerate": "As distill, stopping once every request has its reply.",
    "capture": "As distill, stopping once every reply has its states.",
    "train": "As distill, stopping once the head is exported.",
}


def stage_command(name: str) -> Callable[..., None]:
    def command(
        out: Annotated[Path, typer.Option("--out", metavar="RUN", help="The run's folder.")],
        recipe: o.RecipeArgument = None,
        traffic: o.Traffic = None,
        target: o.Target = None,
        server: o.Server = None,
        init: o.Init = None,
        replay: o.Replay = None,
        from_run: o.From = None,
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
        def action() -> show.Result:
            flags = o.options(
                assignments,
                overrides,
                trust,
                target=target,
                server=server,
                init=init,
                limit=limit,
                max_tokens=max_tokens,
                temperature=temperature,
                epochs=epochs,
                nproc=nproc,
                k=k,
            )
            return getattr(eagle_train, name)(
                recipe, out=out, traffic=traffic or [], replay=replay or [], from_run=from_run, **flags
            )

        execute(action, show.distill if name == "distill" else show.stage, as_json, debug)

    return command


def forget(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    conversations: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Conversation ids, as ingest writes them.")
    ],
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Erase conversations from a run: their replies, their states and the checkpoints trained on them."""
    words = "Erased {requests:,} requests of {conversations:,} conversations.".format_map
    execute(lambda: eagle_train.forget(run, conversations), words, as_json, debug)
