"""Every command, in the order of `--help`.

A command's parameters are named after those of its function in `eagle_train`, so it hands them on whole, as
`locals()`.
"""

import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from eagle_train.cli import options as o
from eagle_train.cli import show
from eagle_train.cli.common import execute, explained
from eagle_train.errors import InputError

STAGES = {
    "distill": "Turn traffic into a head, and measure it. The same command resumes a run.",
    "regenerate": "As distill, stopping once every request has its reply.",
    "capture": "As distill, stopping once every reply has its states.",
    "train": "As distill, stopping once the head is exported.",
}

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


def stage(
    context: typer.Context,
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
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    flags = dict(locals())
    name = flags.pop("context").info_name
    execute(name, show.distill if name == "distill" else show.stage, **flags)


for _name, _help in STAGES.items():
    app.command(_name, help=_help)(stage)


@app.command()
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
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Show the head that distill would make, the vLLM commands, and the disk and memory needed."""
    execute("plan", show.plan, **locals())


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A recipe to print.")] = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """List the built-in recipes, or print one to edit."""
    execute("recipes", show.recipes, **locals())


@app.command()
def ingest(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders, globs, - for stdin, or hf:OWNER/NAME."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The OpenAI chat JSONL file to write.")],
    recipe: Annotated[str | None, typer.Option(help="A recipe whose traffic section applies.")] = None,
    limit: Annotated[int | None, typer.Option(help="Sample this many conversations.")] = None,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Read logs in any supported format, show what they hold, and write them as conversations."""
    execute("ingest", show.ingested, **locals())


@app.command("eval")
def evaluate(
    head: o.Head,
    target: o.Target = None,
    traffic: o.Traffic = None,
    k: o.Drafts = None,
    server: o.Server = None,
    from_run: o.From = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write this HTML report.")] = None,
    recipe: o.RecipeOption = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Measure a head's acceptance on some traffic, counting rounds as vLLM does."""
    execute("evaluate", show.evaluation, **locals())


@app.command()
def verify(
    head: o.Head,
    target: o.Target = None,
    config_only: Annotated[bool, typer.Option("--config-only", help="Read only the two configs.")] = False,
    max_model_len: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The context at which you serve.")
    ] = None,
    draft_max_model_len: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Any max_model_len in your --speculative-config.")
    ] = None,
    server: o.Server = None,
    traffic: o.Traffic = None,
    k: o.Drafts = None,
    recipe: o.RecipeOption = None,
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Check that a head is safe to serve with this target. Exits with 1 on an error."""
    execute("verify", show.verification, **locals())


@app.command()
def diagnose(
    head: Annotated[str | None, typer.Argument(metavar="HEAD", help="A head's folder or Hub id.")] = None,
    target: o.Target = None,
    traffic: o.Traffic = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="LOG_OR_URL", help="A vLLM or SGLang log, or the server's URL.")
    ] = None,
    k: o.Drafts = None,
    server: o.Server = None,
    from_run: o.From = None,
    recipe: o.RecipeOption = None,
    limit: o.Limit = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Say why acceptance is low, by experiment or from a server's metrics. Exits with 1 on an error."""
    execute("diagnose", show.diagnosis, **locals())


@app.command()
def generate(
    head: o.Head,
    prompt: Annotated[list[str], typer.Option("--prompt", metavar="TEXT", help="A user's message. Repeats.")],
    target: o.Target = None,
    k: o.Drafts = None,
    tree: Annotated[int | None, typer.Option(metavar="N", help="Draft a tree of N tokens, k deep.")] = None,
    rule: Annotated[o.Rule, typer.Option(help="How drafts are chosen above temperature 0.")] = "greedy",
    stream: Annotated[bool, typer.Option("--stream", help="Print one prompt's reply as it is made.")] = False,
    recipe: o.RecipeOption = None,
    max_tokens: o.MaxTokens = None,
    temperature: o.Temperature = None,
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Answer prompts by speculative decoding."""
    flags = dict(locals())
    if flags.pop("stream"):
        with explained(debug):
            if as_json or len(prompt) > 1:
                raise InputError(
                    "--stream prints one reply as plain text", "Give one --prompt, and no --json."
                )
        write = partial(print, end="", file=sys.stdout, flush=True)
        flags["on_text"] = lambda index, piece: write(piece)
    execute("generate", partial(show.replies, streamed=stream), **flags)


@app.command()
def export(
    head: o.Head,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder.")],
    layout: Annotated[o.Layout, typer.Option(help="Both engines load the flat one.")] = "flat",
    target: o.Target = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Write any EAGLE-3 head again, in the flat or the speculators layout."""
    execute("export", show.EXPORTED.format_map, **locals())


@app.command()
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
    hf_overrides: o.Overrides = None,
    trust_remote_code: o.Trust = False,
    settings: o.Set = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Verify a head, and upload it with a model card. The repository is private unless you say --public."""
    execute("push", show.pushed, **locals())


@app.command()
def forget(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    conversations: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Conversation ids, as ingest writes them.")
    ],
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Erase conversations from a run: their replies, their states and the checkpoints trained on them."""
    execute("forget", show.FORGOTTEN.format_map, **locals())
