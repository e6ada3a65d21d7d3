"""The one place that decides what a run has finished, what it may reuse, and what must be done again."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe, StoreSettings, TrainSettings
from eagle_train.recipe.options import CHOOSING
from eagle_train.recipe.traffic import FieldMap
from eagle_train.records import Finding
from eagle_train.run.folder import READING, SMALLER, StoredRun
from eagle_train.run.index import Index
from eagle_train.run.sampling import sampled_target
from eagle_train.run.settings import UNSET_IN_VERSION_1
from eagle_train.store.keys import Keys, Mask, as_keys, positions
from eagle_train.target.spec import STREAM_VARIABLE

if TYPE_CHECKING:
    from eagle_train.run.attempt import Run

KEPT_OUTPUTS = "report.json", "report.html", "head", "replaced"
OTHER_OUTPUTS = SMALLER, "outcome.json", "checkpoints", "metrics.jsonl", "tensorboard", "start", "start.json"
"""Of training. `start.json` goes last, so that a kill in between leaves a run that sets them aside again."""


class Stage(Enum):
    DATA = auto()
    START = auto()
    FIT = auto()


def finished(run: StoredRun, stage: Stage) -> bool:
    """By a later output, which appears whole or not at all. A stage that is not finished skips what it has done."""
    outputs = {Stage.DATA: ["report.json"], Stage.START: ["start.json", "head"], Stage.FIT: ["head"]}
    if not any((run.folder / name).exists() for name in outputs[stage]):
        return False
    return stage != Stage.DATA or not (met_damage(run) or len(run.store.lost()))


def met_damage(run: StoredRun) -> bool:
    """Whether a reader, in any process, has met a damaged file since the run was last mended."""
    return any(samples.tree.damage.names() for samples in (run.journal, run.store))


# Which requests the run has, and which of them still need the target.


def index_for(run: Run, traffic: Index) -> Index:
    """The requests that the run will have. It keeps its branches, or takes those of `--from`."""
    own, train, source = _own_index(run, traffic), run.recipe.train, run.source
    if run.index.is_branch.any():
        kept = _kept_branches(run, train)
        unchanged = own is run.index.own and len(kept) == len(run.index.branches)
        return run.index if unchanged else own.with_branches(kept)
    if source and not (run.training_began or run.streams):
        kept = _kept_branches(source, train)
        return own.with_branches(kept[source.journal.has(kept)])
    return own


def _kept_branches(holder: StoredRun, train: TrainSettings) -> Keys:
    """They are paid for, so only a key of 0 drops a sort. For another amount, all are chosen anew."""
    index, recorded = holder.index, holder.state.recipe["train"]
    if any(getattr(train, key) not in (None, 0, recorded.get(key)) for key in ("branches", "copying")):
        return as_keys(())
    written = train.branches != 0
    tasks = written if train.copying is None else train.copying != 0
    return index.keys[index.is_branch & np.where(index.is_task, tasks, written)]


def _own_index(run: Run, traffic: Index) -> Index:
    had = run.index.own
    if not run.training_began or traffic is had:
        return traffic
    places = positions(had.keys, traffic.keys)
    lacking = had.count(lambda kind: kind.source, places < 0).keys()
    if lacking and run.state.reading < READING and lacking <= traffic.count(lambda kind: kind.source).keys():
        log.warning(
            "An earlier release read some of this traffic differently, and the run keeps the requests that it has. "
            "To train on the traffic as it is read now, use a new --out with --from %s.",
            run.folder,
        )
        return had
    if lacking:
        raise InputError(
            f"{run.folder} was trained on requests that this traffic lacks",
            f"Give the same traffic, or more. Or use a new --out, with --from {run.folder} to reuse what matches.",
        )
    if len(traffic) != len(had) or traffic.only(places) != had:
        if finished(run, Stage.FIT):
            return traffic
        log.warning(
            "The traffic has grown. Training first finishes without the new requests; run again to add them."
        )
    return had.with_temperatures_of(traffic.only(places))


def must_train_again(run: Run, index: Index) -> bool:
    return run.training_began and index != run.index


def set_training_aside(run: StoredRun, folder: Path | None = None) -> Path:
    """Keep the head and its report under `earlier/`, and clear the way for training on other data.

    `folder` is that of one generation.
    """
    folder = folder or run.folder
    kept = run.folder / "earlier" / str(len(list(run.folder.glob("earlier/*"))) + 1)
    for name in KEPT_OUTPUTS:
        if (folder / name).exists():
            kept.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
    for name in OTHER_OUTPUTS:
        remove(folder / name)
    return kept


def _open(run: Run) -> Mask:
    """A fault that may have passed is tried again. Not once training has begun, or the steps would change."""
    retry = (run.recipe.server.urls or run.recipe.server.launch) and not run.training_began
    return ~run.skipping(lambda why: why["permanent"] or not retry)


def unanswered(run: Run) -> Mask:
    return _open(run) & ~run.holdings.answered & ~run.holdings.captured


def capturable(run: Run) -> Mask:
    return _open(run) & run.holdings.answered


def uncaptured(run: Run) -> Keys:
    if run.store.full or (run.streams and run.training_began):
        return as_keys(())
    return held_out_first(run, capturable(run) & ~run.holdings.captured)


def held_out_first(run: Run, rows: Mask | slice = slice(None)) -> Keys:
    """The order in which a capped store is filled: held-out states are read the most often."""
    trained = run.index.column(lambda kind: kind.split == "train")[rows]
    return run.index.keys[rows][trained.argsort(kind="stable")]


def unstored(run: Run, index: Index) -> Mask:
    """The requests that need more disk."""
    held = run.holdings_of(index)
    stored = held.captured | index.having(as_keys(run.skipped))
    if run.streams and run.training_began:
        stored |= held.answered
    if run.source and states_suit(run, run.source):
        stored |= run.source.store.has(index.keys)
    return ~stored


# Under which settings stored work stays valid.


def _reply_settings(recipe: Recipe) -> dict[str, Any]:
    target = {"target.model": recipe.target.model, "target.hf_overrides": recipe.target.hf_overrides}
    return target | recipe.flat("generate")


def _server_settings(run: Run) -> dict[str, Any]:
    """Those that change this target's states, and that the preflight checks."""
    if run.target.reduces_late:
        return {"whole_sums": True}
    stream = run.target.stream(run.recipe.server.env)
    return {} if stream is None else {STREAM_VARIABLE: stream}


def fingerprints(run: Run) -> dict[str, dict[str, Any]]:
    """For each stage, the settings that decide its output. The rest may change between attempts."""
    recipe, replies = run.recipe, _reply_settings(run.recipe)
    features = replies | {"head.aux_layers": list(run.spec.aux_layers), "store.dtype": recipe.store.dtype}
    features |= {} if _doubtful(run, run) else _server_settings(run)
    training = recipe.flat("traffic", "head", "train") | {"eval.k": recipe.eval.k}
    for key in CHOOSING:
        del training[f"traffic.{key}"]
    return {"replies": replies, "features": features, "training": training}


def _check(run: StoredRun, made_with: Mapping[str, Any], now: Mapping[str, Any], fix: str) -> None:
    """A key that an earlier release did not record is no difference."""
    for key, value in made_with.items():
        if now.get(key, value) != value:
            was, wanted = ("unset" if each is None else each for each in (value, now[key]))
            raise InputError(f"{run.folder} was made with {key} = {was}, not {wanted}", fix)


def check_source(source: StoredRun, recipe: Recipe) -> None:
    _check(
        source,
        source.state.stages["replies"],
        _reply_settings(recipe),
        "Use that value, or leave out --from.",
    )


def _reuse(run: Run) -> str:
    return f"Use that value, or a new --out with --from {run.folder} to reuse its"


def check_stored(run: Run) -> None:
    """Refuse settings under which the replies or the states would be wrong."""
    now, recorded = fingerprints(run), run.state.stages
    if len(run.journal):
        _check(run, recorded["replies"], now["replies"], "Use that value, or a new --out.")
    if len(run.store):
        _check(run, run.store.fingerprint, now["features"], f"{_reuse(run)} replies.")
    # An upgrade or a repair can take a full store a little past the cap that it has had.
    lowered = run.recipe.store.half_cap < StoreSettings(**run.state.recipe.get("store", {})).half_cap
    if len(run.store) and lowered and run.store.size() > run.recipe.store.half_cap:
        raise InputError(
            f"{run.folder} holds {run.store.size() / 1e9:,.3g} GB of states, over half of store.max_gb",
            f"Raise it, or delete {run.store.folder} and keep the replies.",
        )


def check_settings(run: Run) -> None:
    """Refuse settings under which any stored work would be wrong."""
    check_stored(run)
    now, recorded, source = fingerprints(run), run.state.stages, run.source
    if run.training_began:
        # A `train` key or a mapped field that the run's release lacked must stay unset.
        lacked = dict.fromkeys(key for key in now["training"] if key.startswith("train."))
        unset = UNSET_IN_VERSION_1 if run.start()["version"] == 1 else {}
        made_with, wanted = (
            {key: unset.get(key) if value is None else value for key, value in keys.items()}
            for keys in (lacked | recorded["training"], now["training"])
        )
        if isinstance(fields := made_with.get("traffic.fields"), dict):
            made_with["traffic.fields"] = FieldMap().model_dump() | fields
        if str(made_with.get("traffic.keep_replies")).lower() in ("false", "no", "off"):
            made_with["traffic.keep_replies"] = False  # As text it was a glob, which matched no model.
        _check(run, made_with, wanted, f"{_reuse(run)} replies and states.")
    if source:
        check_source(source, run.recipe)
        if (
            source.has_replies
            and sampled_target(run.recipe, run.target, source).sampling != run.target.sampling
        ):
            cause = f"{source.folder} and {run.folder} began with different sampling defaults"
            raise InputError(cause, "Leave out --from.")


def _doubtful(run: Run, owner: StoredRun) -> bool:
    """Whether vLLM gave its states before the server's settings were checked, for a target on which that went wrong."""
    settings, by_vllm = _server_settings(run), str(owner.state.capture).startswith("vLLM")
    unchecked = settings.keys() - owner.store.fingerprint.keys()
    return bool(unchecked and len(owner.store) and by_vllm and settings.get(STREAM_VARIABLE) != 1)


def states_suit(run: Run, source: StoredRun) -> bool:
    """Whether the source's states are of this run's layers, and at least as precise as it asks."""
    theirs = source.store.fingerprint
    precise = run.recipe.store.dtype == "int8" or theirs.get("store.dtype") != "int8"
    alike = all(theirs.get(key, value) == value for key, value in _server_settings(run).items())
    return precise and alike and not _doubtful(run, source) and source.has_layers(run.spec.aux_layers)


def state_findings(run: Run) -> list[Finding]:
    fault = "one rank's partial sums" if run.target.reduces_late else "without the last attention residual"
    message = f"An earlier release captured this run's states, and they may be {fault}."
    fix = f"Capture them again, and train: use a new --out with --from {run.folder}."
    return [Finding("aux_layers", "error", message, fix)] * _doubtful(run, run)
