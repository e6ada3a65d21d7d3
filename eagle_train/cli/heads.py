"""Commands that use, convert or publish a finished head."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import eagle_train
from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import Debug, Json, Set, execute
from eagle_train.errors import InputError


class Layout(StrEnum):
    flat = "flat"
    speculators = "speculators"


class Rule(StrEnum):
    greedy = "greedy"
    probabilistic = "probabilistic"


def generate(
    head: o.Head,
    prompt: Annotated[list[str], typer.Option("--prompt", metavar="TEXT", help="A user's message. Repeats.")],
    target: o.Target = None,
    k: o.Drafts = None,
    tree: Annotated[int | None, typer.Option(metavar="N", help="Draft a tree of N tokens, k deep.")] = None,
    rule: Annotated[Rule, typer.Option(help="How drafts are chosen above temperature 0.")] = Rule.greedy,
    stream: Annotated[bool, typer.Option("--stream", help="Print one prompt's reply as it is made.")] = False,
    recipe: o.RecipeOption = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Answer prompts by speculative decoding."""
    stdout = sys.stdout

    def on_text(index: int, piece: str) -> None:
        print(piece, end="", file=stdout, flush=True)

    def action() -> show.Result:
        if stream and (as_json or len(prompt) > 1):
            raise InputError("--stream prints one reply as plain text", "Give one --prompt, and no --json.")
        flags = o.options(
            assignments, overrides, trust, target=target, max_tokens=max_tokens, temperature=temperature, k=k
        )
        return eagle_train.generate(
            head,
            prompt=prompt,
            tree=tree,
            rule=rule.value,
            on_text=on_text if stream else None,
            recipe=recipe,
            **flags,
        )

    def words(result: show.Result) -> str:
        texts = [""] if stream else [reply["text"] for reply in result["replies"]]
        return "\n\n".join([*texts, show.table(show.acceptance(result))])

    execute(action, words, as_json, debug)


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


def push(
    head: o.Head,
    repo: Annotated[
        str, typer.Argument(metavar="REPO", help="OWNER/NAME on the Hub, with an optional @branch.")
    ],
    target: o.Target = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the files and the card, and send nothing.")
    ] = False,
    recipe: o.RecipeOption = None,
    overrides: o.Overrides = None,
    trust: o.Trust = False,
    assignments: Set = None,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Verify a head, and upload it with a model card. The repository is private unless you say --public."""

    def action() -> show.Result:
        flags = o.options(assignments, overrides, trust, target=target)
        return eagle_train.push(head, repo, public=public, dry_run=dry_run, recipe=recipe, **flags)

    execute(action, show.pushed, as_json, debug)
