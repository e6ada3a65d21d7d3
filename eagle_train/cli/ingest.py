"""`eagle-train ingest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from eagle_train.cli.common import Debug, Json, Set, execute, parse_settings


def _show(found: dict[str, Any]) -> str:
    def spread(name: str) -> str:
        return ", ".join(f"{measure} {value:,}" for measure, value in found[name].items())

    def counts(name: str) -> str:
        return ", ".join(f"{key} ({count:,})" for key, count in found[name].items()) or "none"

    lines = {
        "Files": f"{found['files']:,}",
        "Formats": counts("formats"),
        "Conversations": f"{found['conversations']:,} of {found['conversations_found']:,}",
        "Turns to answer": f"{found['requests']:,} (a conversation: {spread('turns_per_conversation')})",
        "Prompt characters": spread("prompt_characters"),
        "Skipped": counts("skipped"),
        "Written to": found["out"],
    }
    return "\n".join(f"{label:<19}{value}" for label, value in lines.items())


def ingest(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders, globs, - for stdin, or hf:OWNER/NAME."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The OpenAI chat JSONL file to write.")],
    recipe: Annotated[str | None, typer.Option(help="A recipe whose traffic section applies.")] = None,
    limit: Annotated[int | None, typer.Option(help="Sample this many conversations.")] = None,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Read logs in any supported format, show what they hold, and write them as conversations."""

    def action() -> dict[str, Any]:
        from eagle_train.commands.ingest import ingest as run

        return run(paths, out=out, recipe=recipe, limit=limit, settings=parse_settings(assignments))

    execute(action, _show, as_json, debug)
