"""How a command calls its function, and reports the result or the error."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any

import typer

import eagle_train
from eagle_train.errors import InputError, failure_of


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
        if key.strip() == "server.extra_args" and key.strip() in settings:
            raise InputError("--set server.extra_args is given twice", "Give all the flags in one.")
        settings[key.strip()] = parse(value, f"The value of --set {key}")
    return settings


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags as a function takes them. Those that were not given are left to its defaults, or to the recipe."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    if "hf_overrides" in given:
        try:
            given["hf_overrides"] = json.loads(given["hf_overrides"])
        except ValueError as error:
            raise InputError(
                f"--hf-overrides is not valid JSON: {error}", "Quote it as you do for vLLM."
            ) from error
    if "settings" in given:
        given["settings"] = parse_settings(given["settings"])
    return given


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextmanager
def explained(debug: bool) -> Iterator[None]:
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
    function: str, show: Callable[[dict[str, Any]], str], as_json: bool, debug: bool, **flags: Any
) -> None:
    """Call `eagle_train.<function>`. Only its result reaches stdout: as JSON, or as `show` words it.

    The function comes by name because its import is slow, and may be interrupted or fail like the call.
    """
    from eagle_train.progress import show_messages, waiting

    show_messages(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    before = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with explained(debug), redirect_stdout(sys.stderr):
            keywords = _keywords(flags)
            with waiting("Python to load the libraries"):
                command = getattr(eagle_train, function)
            result = command(**keywords)
    finally:
        signal.signal(signal.SIGTERM, before)
    if result:
        print(json.dumps(result) if as_json else show(result))
    if any(finding["severity"] == "error" for finding in result.get("findings", [])):
        raise typer.Exit(1)
