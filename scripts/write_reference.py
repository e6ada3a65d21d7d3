"""Write docs/reference.md from the command line and the recipe's own descriptions. A test checks that it is current."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel

from eagle_train.cli import app
from eagle_train.recipe.model import Recipe

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MARK = "<!-- scripts/write_reference.py writes what follows. -->\n"


def command_rows() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        shown = [p for p in command.params if p.name not in ("as_json", "debug")]
        words = " ".join(f"`{p.opts[0] if p.opts[0].startswith('-') else p.metavar}`" for p in shown)
        yield f"| `{name}` | {command.help} | {words} |"


def key_rows(section: BaseModel, prefix: str) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), BaseModel):
            yield from key_rows(value, f"{prefix}{name}.")
        else:
            default = "" if value in (None, [], {}) else f"`{str(value).lower()}`"
            yield f"| `{prefix}{name}` | {default} | {field.description} |"


def page() -> str:
    lines = [
        "",
        "## Commands",
        "",
        "| Command | What it does | Arguments |",
        "|---|---|---|",
        *command_rows(),
    ]
    for name, section in Recipe():
        if isinstance(section, BaseModel):
            note = [type(section).__doc__, ""] if type(section).__doc__ else []
            lines += ["", f"## `{name}`", "", *note, "| Key | Default | Meaning |", "|---|---|---|"]
            lines += key_rows(section, f"{name}.")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
