"""Arguments that mean the same in every command that has them."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Layout = Literal["flat", "speculators"]
Rule = Literal["greedy", "probabilistic"]

Head = Annotated[str, typer.Argument(metavar="HEAD", help="A head's folder or Hub id.")]
RecipeArgument = Annotated[
    str | None, typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in recipe's name.")
]
RecipeOption = Annotated[
    str | None, typer.Option("--recipe", metavar="RECIPE", help="A YAML file, or a built-in recipe's name.")
]
Target = Annotated[
    str | None, typer.Option("--target", metavar="MODEL", help="The served model: a folder or a Hub id.")
]
Traffic = Annotated[
    list[str] | None, typer.Option("--traffic", metavar="PATH", help="Logs: a file, folder or glob. Repeats.")
]
Replay = Annotated[
    list[str] | None,
    typer.Option("--replay", metavar="PATH", help="Older traffic to mix in, against forgetting. Repeats."),
]
Server = Annotated[
    list[str] | None, typer.Option("--server", metavar="URL", help="A vLLM server of the target. Repeats.")
]
Init = Annotated[str | None, typer.Option("--init", metavar="HEAD", help="Continue this head.")]
From = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Reuse this run's replies and states.")
]
Overrides = Annotated[
    str | None, typer.Option("--hf-overrides", metavar="JSON", help="The config overrides that vLLM gets.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Let the target's own Python code run.")]
Limit = Annotated[int | None, typer.Option("--limit", metavar="N", help="Sample this many conversations.")]
MaxTokens = Annotated[int | None, typer.Option("--max-tokens", metavar="N", help="The longest reply.")]
Temperature = Annotated[
    float | None, typer.Option("--temperature", metavar="T", help="For requests that set none.")
]
Epochs = Annotated[int | None, typer.Option("--epochs", metavar="N", help="Passes over the training split.")]
Nproc = Annotated[
    int | None, typer.Option("--nproc", metavar="N", help="Ranks on this node. By default, all its GPUs.")
]
Drafts = Annotated[int | None, typer.Option("-k", metavar="N", help="Drafts in a round. 3 by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks. They may quote traffic.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Set any recipe key. Repeats.")
]
