"""Check that a finished run's head is still the one that it exported, and export it again if it is not."""

import shutil
import tempfile
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from eagle_train.assess.scorer import acceptance_length
from eagle_train.drafts.folder import StoredHead, read_head
from eagle_train.errors import EagleTrainError, InputError
from eagle_train.files import (
    PARTIAL,
    POINTER,
    atomic,
    link_or_copy,
    read_versioned,
    remove,
    sha256,
    switch_files,
)
from eagle_train.progress import log
from eagle_train.run import splits
from eagle_train.run.folder import REPORT_VERSION, StoredRun
from eagle_train.run.ledger import Ledger
from eagle_train.stages.export import (
    CONFIG,
    HEAD_FILES,
    OUTCOME_VERSION,
    WEIGHTS,
    digests_of,
    trained_head,
    write_outcome,
)
from eagle_train.store.damage import Damaged
from eagle_train.training.checkpoints import Checkpoints

SCORE_MAY_FALL = 0.02
"""On another device, near-ties flip."""


def _outcome(run: StoredRun) -> dict[str, Any]:
    """That of the current head."""
    ledger = Ledger.of(run.folder)
    # Generation 1's is moved there after the ledger is written.
    path = (run.folder if run.training_began else ledger.current_folder or run.folder) / "outcome.json"
    return read_versioned(path, OUTCOME_VERSION) if path.exists() else {}


def is_intact(run: StoredRun) -> bool:
    """By the digests of the export. False for a run of a release that recorded none."""
    digests = _outcome(run).get("sha256")
    return bool(digests) and digests == digests_of(run.folder / "head")


def _rebuilt(run: StoredRun, outcome: dict[str, Any]) -> StoredHead | None:
    """None if what the head was exported from is gone. An old head may have changed, so only a digest vouches for it."""
    with suppress(InputError):
        if outcome.get("kept_old_head") and run.recipe.head.init:
            return read_head(run.recipe.head.init, run.tensors) if "sha256" in outcome else None
        if outcome.get("steps") == 0:
            return trained_head(run, None)
        checkpoints = Checkpoints(run.folder / "checkpoints")
        for read in (checkpoints.best, checkpoints.latest):
            if (checkpoint := read()) and checkpoint.step == outcome.get("best_step"):
                return trained_head(run, checkpoint)
    return None


def _scores_as_reported(run: StoredRun, head: StoredHead) -> bool | None:
    """None where the report or the test split's states are gone or damaged."""
    path, keys = run.folder / "report.json", splits.keys(run, "test")
    if not (path.exists() and keys and all(key in run.store for key in keys)):
        return None
    reported = read_versioned(path, REPORT_VERSION)["acceptance_length"]
    try:
        return bool(acceptance_length(run, head, "test") >= (1 - SCORE_MAY_FALL) * reported)
    except Damaged:  # A later stage mends it.
        return None


def _unsound(run: StoredRun) -> list[str]:
    """The files at fault, as far as can be told with neither digests nor a checkpoint."""
    folder = run.folder / "head"
    if missing := [name for name in HEAD_FILES if not (folder / name).is_file()]:
        return missing
    try:
        tensors = run.tensors
    except InputError as error:
        log.warning("%s, so %s is not compared with what the run exported.", error.cause, folder)
        return []
    try:
        head = read_head(folder, tensors)
    except InputError as error:
        return [CONFIG if CONFIG in error.cause else WEIGHTS]
    if (scores := _scores_as_reported(run, head)) is None:
        log.warning(
            "%s loads, but the run has no digest, checkpoint or test score to compare it with.", folder
        )
    return [WEIGHTS] * (scores is False)


def _originals(run: StoredRun, outcome: dict[str, Any], scratch: Path) -> dict[str, Path]:
    """For each file that can be made again, a copy as it was exported."""
    if head := _rebuilt(run, outcome):
        head.write(scratch)
    # A later release may word the config otherwise. The one in `start/` is of the run's own.
    copies = [*sorted(scratch.glob("*"), reverse=True), run.folder / "start" / CONFIG]
    if digests := outcome.get("sha256"):
        return {path.name: path for path in copies if sha256(path) == digests.get(path.name, "")}
    if head is None:
        return {}
    same = {path.name: path for path in copies if sha256(path) == sha256(run.folder / "head" / path.name)}
    if WEIGHTS not in same and _scores_as_reported(run, head) is False:
        return {}
    return {path.name: path for path in copies} | same


def _fault(path: Path) -> str:
    return f"{path} {'is not the file that the run exported' if path.exists() else 'is missing'}"


def _keep_changed(run: StoredRun, path: Path) -> str:
    """The change may have been meant."""
    names = chain([path.name], (f"{path.stem}-{number}{path.suffix}" for number in count(2)))
    kept = next(free for name in names if not (free := run.folder / "replaced" / name).exists())
    kept.parent.mkdir(exist_ok=True)
    link_or_copy(path, kept)
    return f" What was there is now {kept}."


def _replace(run: StoredRun, path: Path, original: Path) -> None:
    message = f"{_fault(path)}, so it is exported again."
    log.warning("%s", message + (_keep_changed(run, path) if path.exists() else ""))
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as partial:
        shutil.copyfile(original, partial)


def publish_current(run: StoredRun) -> None:
    """Make `RUN/head` a copy of the current generation's head. It is a whole head at every moment."""
    ledger, head = Ledger.of(run.folder), run.folder / "head"
    if not (folder := ledger.current_folder):
        remove(head)
        return
    if is_intact(run) and not (head / POINTER).is_symlink():
        return
    if (digests := _outcome(run).get("sha256")) and digests != digests_of(folder / "head"):
        raise EagleTrainError(
            f"{folder / 'head'} is not the head that the run exported",
            "Restore it from a copy, or choose another generation with `refresh --restore`.",
        )
    outcomes = (read_versioned(path, OUTCOME_VERSION) for path in folder.parent.glob("*/outcome.json"))
    known = {digest for each in outcomes for digest in each.get("sha256", {}).values()}
    for name, digest in digests_of(head).items():
        if digest and digest not in known and digest != sha256(folder / "head" / name):
            log.warning("%s.%s", _fault(head / name), _keep_changed(run, head / name))
    head.mkdir(exist_ok=True)
    switch_files(head, folder / "head")


def restore_head(run: StoredRun, *, mend: bool = True) -> None:
    """The caller holds the run's lock. Without `mend`, the run stays as it is, and any fault is an error."""
    if run.refreshed and not run.training_began:
        if not (mend or is_intact(run)):
            raise EagleTrainError(
                f"{run.folder / 'head'} is not its current generation's head",
                "Without --dry-run, it is restored.",
            )
        publish_current(run)
        return
    folder, reports = run.folder / "head", [run.folder / "report.json", run.folder / "report.html"]
    if not (folder.exists() or reports[0].exists()) or is_intact(run):
        return
    outcome = _outcome(run)
    with tempfile.TemporaryDirectory(PARTIAL, ".", run.folder) as scratch:
        originals = _originals(run, outcome, Path(scratch, "head"))
        digests = outcome.get("sha256") or {name: sha256(path) for name, path in originals.items()}
        faulty = (
            [name for name in digests if sha256(folder / name) != digests[name]] if digests else _unsound(run)
        )
        if lost := [name for name in faulty if name not in originals]:
            if folder.exists():
                raise EagleTrainError(
                    f"{_fault(folder / lost[0])}, and the run no longer has what it was exported from",
                    f"Restore it from a copy. Or delete {folder} and run the run's command again, to train anew.",
                )
            for path in reports:  # Training goes on from what is left, and may give another head.
                remove(path)
            return
        if faulty and not mend:
            raise EagleTrainError(_fault(folder / faulty[0]), "Without --dry-run, it is exported again.")
        for name in faulty:
            _replace(run, folder / name, originals[name])
    if mend and outcome:
        write_outcome(run, outcome, folder)
