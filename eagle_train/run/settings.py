"""The settings of a command, given those that a run passes on."""

from contextlib import closing
from pathlib import Path
from typing import Any

from eagle_train.drafts.config import NGRAM, names_ngram, names_shipped, with_origin
from eagle_train.drafts.kinds import SHIPPED
from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.keys import nested
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import CHOOSING, Location, Locations, Options, listed, resolve
from eagle_train.recipe.vllm import Vllm, release_of
from eagle_train.run.folder import StoredRun
from eagle_train.run.ledger import Ledger
from eagle_train.target.repository import Repository
from eagle_train.teacher.served.http import Server

UNSET_IN_VERSION_1 = {"train.epochs": 3, "train.weight_decay": 0.0}
"""What these keys mean, when unset, to a run whose `start.json` is of version 1."""
OF_ANY_KIND, OF_ONE_KIND = (
    ("aux_layers", "draft_vocab_size", "rope"),
    ("unroll", "anchors", "block_decay", "freeze_experts"),
)
"""The `head` keys that a run passes on to one of another kind, and the `train` keys that it does not."""


REFRESH_REPLAY = 1.5
SMALLEST_LIMIT = 1000
"""A run's `--limit` bounds each refresh too, but that of a trial must not starve it."""
KEPT_BY_A_REFRESH = *OF_ONE_KIND, "step_decay", "optimizer", "max_grad_norm", "seed"
"""The other `train` keys were chosen for another head and another amount of data."""


def _inherited(source: StoredRun) -> dict[str, Any]:
    """Not what belongs to the run's machines, nor anything that publishes."""
    recipe = {name: keys for name, keys in source.state.recipe.items() if name not in ("compute", "hub")}
    # A recipe that lacks this key has those defaults written out, though nobody chose them.
    if "noise" not in recipe["train"]:
        recipe["train"] = {
            k: v for k, v in recipe["train"].items() if UNSET_IN_VERSION_1.get(f"train.{k}") != v
        }
    return recipe | {"server": recipe["server"] | {"urls": []}, "eval": recipe["eval"] | {"samples": 0}}


def _passed_on(source: StoredRun, recipe: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Its `recipe`, less what would steer the head that the `head` keys in `asked` choose."""
    head = dict(recipe["head"])
    old = head.pop("kind", "eagle3")
    if asked.get("kind", old) == old:
        if old in SHIPPED and head["init"] == old:  # Here, a folder may have that name.
            recipe = recipe | {"head": recipe["head"] | {"init": None}}
        return recipe | {"head": head} if asked.get("init") else recipe
    shipped = any(name in (old, asked["kind"]) for name in SHIPPED)
    kept = {key: head[key] for key in OF_ANY_KIND if key in head and not shipped}
    if head.get("init") and not shipped:
        kept["aux_layers"] = source.store.fingerprint.get("head.aux_layers")
    new = recipe | {"head": kept, "train": {k: v for k, v in recipe["train"].items() if k not in OF_ONE_KIND}}
    before, after = (
        Recipe(head=each["head"], train=each["train"]).flat("head", "train") for each in (recipe, new)
    )
    if dropped := [
        key for key in before if before[key] != after[key] and key not in ("head.kind", "head.aux_layers")
    ]:
        log.info("%s is a run of another kind, so it does not pass on %s.", source.folder, ", ".join(dropped))
    return new


def _pinned_draft(name: str) -> str:
    return name if names_shipped(name) or names_ngram(name) else str(Repository.at(name))


def _pinned(recipe: Recipe, source: StoredRun | None) -> Recipe:
    """The recipe with folders as absolute paths, so that it means the same from any working directory."""
    model, init = recipe.target.model, recipe.head.init
    known = source.state.stages["replies"]["target.model"] if source else None
    # The target of `--from` need not exist any more.
    same = model is None or known in (model, str(Path(model).expanduser().resolve()))
    model = known if same else str(Repository.at(model or ""))
    # One that is gone troubles only the commands that need it.
    if (incumbent := recipe.eval.incumbent) and Path(incumbent).expanduser().exists():
        incumbent = _pinned_draft(incumbent)
    return recipe.changed(
        target={"model": model},
        head={"init": init and _pinned_draft(init)},
        eval={"incumbent": incumbent},
    )


def settings_of(
    recipe: Location | None, options: Options, source: StoredRun | None, traffic: Locations
) -> Recipe:
    """Without a recipe, `--from` passes on its own, less what the new arguments replace."""
    if not listed(traffic) and (options.get("since") or options.get("until")):
        raise InputError("--since and --until choose among logs, and none were given", "Pass --traffic PATH.")
    base = _inherited(source) if source else {}
    if options.get("init"):
        base.pop("head", None)
    elif source and recipe is None:
        asked = nested(options.get("settings") or {}, "The arguments", once=False).get("head")
        base = _passed_on(source, base, asked if isinstance(asked, dict) else {})
    if source and listed(traffic):
        base["traffic"] = base["traffic"] | dict.fromkeys(CHOOSING)
    return _pinned(with_origin(resolve(recipe, options, base)), source)


def refresh_settings(recipe: Location | None, options: Options, run: StoredRun, ledger: Ledger) -> Recipe:
    """The run's own, or those of `recipe`, less what made its first head. They hold for one command."""
    if options.get("init") or options.get("incumbent"):
        raise InputError(
            "A refresh continues the run's own head, and is measured against it",
            "Leave out `init` and `incumbent`.",
        )
    base = _inherited(run) | {"compute": run.state.recipe["compute"] | {"nproc": None}}
    if recipe is not None:
        # A built-in recipe names a target, which must not undo a move to another.
        base = resolve(recipe, {}).model_dump(mode="json") | {"target": base["target"]}
    else:
        limit = base["traffic"].get("limit")
        base["traffic"] = base["traffic"] | {
            "since": None,
            "until": None,
            "limit": limit and max(limit, SMALLEST_LIMIT),
        }
    base["eval"] = base["eval"] | {"incumbent": NGRAM}
    if ledger.current:
        base["head"] = {"grow_vocab": False} if base["head"].get("grow_vocab") is False else {}
        kept = {key: value for key, value in base["train"].items() if key in KEPT_BY_A_REFRESH}
        base["train"] = kept | {"replay_ratio": REFRESH_REPLAY}
    return _pinned(resolve(None, options, base), run)


def continuing(settings: Recipe, ledger: Ledger) -> Recipe:
    """With the current head to start from. Without one, the run starts as it first did."""
    folder = ledger.current_folder
    if folder:
        return settings.changed(head={"init": str(folder / "head")})
    return settings.changed(
        head={"draft_vocab_size": settings.refresh.draft_vocab_size or settings.head.draft_vocab_size}
    )


def serving_vllm(recipe: Recipe, *runs: StoredRun | None) -> Vllm:
    """The version that is named. Else the oldest of the servers' and of those that the runs have met, since
    replies may come from production, and states from a newer server."""
    settings = recipe.server
    if settings.vllm_version:
        return Vllm(settings.vllm_version, settings.args)
    versions = [run.state.vllm_version for run in runs if run]
    for url in settings.urls:
        with closing(Server(url, settings.model_copy(update={"timeout": 10.0}))) as server:
            versions.append(server.version())
    known = [version for version in versions if release_of(version)]
    if settings.urls and not known:
        log.warning("No --server gave its version. Unless it is a recent one, set server.vllm_version.")
    return Vllm(min(known, key=lambda version: release_of(version) or 0, default=None), settings.args)
