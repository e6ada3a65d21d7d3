"""The command line: parse arguments, call one function, print. Heavy imports wait until a command runs."""

from importlib.metadata import version
from typing import Annotated

import typer

from eagle_train.cli import checks, distill, heads, ingest, planning

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"eagle-train {version('eagle-train')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    # The deepspeed launcher passes this.
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Train an EAGLE-3 draft head on your own LLM traffic, and prove it before you deploy it."""


for _name, _help in distill.STAGES.items():
    app.command(_name, help=_help)(distill.stage_command(_name))
app.command()(planning.plan)
app.command()(planning.recipes)
app.command()(ingest.ingest)
app.command("eval")(checks.evaluate)
app.command()(checks.verify)
app.command()(checks.diagnose)
app.command()(heads.generate)
app.command()(heads.export)
app.command()(heads.push)
app.command()(distill.forget)


def main() -> None:
    app(prog_name="eagle-train")
