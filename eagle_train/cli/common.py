"""Options that several commands share, and how a command reports its result or its error."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Annotated, Any

import typer

from eagle_train.errors import InputError, failure_of

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks. They may quote traffic.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Set any recipe key. Repeats.")
]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """`--set` arguments by dotted key, with YAML values."""
    from eagle_train.recipe.text import parse

    settings = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(
                f"--set {assignment} gives no key and value", "Write it as --set train.unroll=5."
            )
        if key.strip() == "head.aux_layers" and value.replace(",", "").replace(" ", "").isdigit():
            value = f"[{value}]"
        settings[key.strip()] = parse(value, f"The value of --set {key}")
    return settings


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextmanager
def _explained(debug: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Finished work is kept: run the same command to go on.", file=sys.stderr)
        raise typer.Exit(1) from None
    except Exception as error:
        if debug:
            raise
        error = failure_of(error)
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_code) from None


def execute(
    action: Callable[[], dict[str, Any]], show: Callable[[dict[str, Any]], str], as_json: bool, debug: bool
) -> None:
    """Run a command. Only its result reaches stdout: as JSON, or as `show` words it."""
    from eagle_train.progress import show_messages

    show_messages(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with _explained(debug), redirect_stdout(sys.stderr):
            result = action()
    finally:
        signal.signal(signal.SIGTERM, before)
    if result:
        print(json.dumps(result) if as_json else show(result))
    if any(finding["severity"] == "error" for finding in result.get("findings", [])):
        raise typer.Exit(1)
