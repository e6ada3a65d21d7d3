"""The command line: parse arguments, call one function, print. Heavy imports wait until a command runs."""

from eagle_train.cli.commands import app


def main() -> None:
    app(prog_name="eagle-train")
