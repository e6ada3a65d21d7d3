"""Export the best checkpoint as the run's head."""

from pathlib import Path
from typing import Any

from eagle_train.assess.scorer import acceptance_length
from eagle_train.drafts.folder import StoredHead, read_head
from eagle_train.drafts.kinds import SHIPPED, SIDE_FILES
from eagle_train.errors import EagleTrainError
from eagle_train.files import atomic, read_versioned, remove, sha256, write_json
from eagle_train.progress import waiting
from eagle_train.run.attempt import Run
from eagle_train.run.folder import StoredRun
from eagle_train.training.checkpoints import Checkpoint, Checkpoints
from eagle_train.training.tracking import read_metrics

OUTCOME_VERSION = 2
"""Version 1 has no `sha256`."""
CONFIG, WEIGHTS = HEAD_FILES = "config.json", "model.safetensors"


def digests_of(head: Path) -> dict[str, str | None]:
    names = *HEAD_FILES, *(name for name in SIDE_FILES if (head / name).exists())
    return {name: sha256(head / name) for name in names}


def write_outcome(run: StoredRun, outcome: dict[str, Any], head: Path) -> None:
    write_json(
        run.folder / "outcome.json", {**outcome, "version": OUTCOME_VERSION, "sha256": digests_of(head)}
    )


def trained_head(run: StoredRun, checkpoint: Checkpoint | None) -> StoredHead:
    """A checkpoint leaves out the frozen weights, which `start/` has."""
    head = read_head(run.folder / "start", run.tensors)
    return head.with_weights(checkpoint.weights) if checkpoint else head


@waiting("the head to be written")
def export(run: Run, steps: int) -> None:
    """Leaves `outcome.json`, then `head/`. A continued head that gained nothing on the validation split stays as it was."""
    init, best, head = run.recipe.head.init, None, None
    outcome: dict[str, Any] = {"steps": steps, "best_step": 0, "kept_old_head": False}
    if steps:
        checkpoints = Checkpoints(run.folder / "checkpoints")
        best = checkpoints.best() or checkpoints.latest()
        if best is None or best.validation is None:
            raise EagleTrainError(
                f"No checkpoint in {checkpoints.folder} can be exported", "Delete that folder, and run again."
            )
        old = run.start()["old_head"]
        outcome |= {"best_step": best.step, "validation_acceptance_length": best.validation}
        if init and old["on_its_own_layers"] and best.validation <= old["validation"]:
            head, outcome["kept_old_head"] = read_head(init, run.tensors), True
    with atomic(run.folder / "head") as partial:
        (head or trained_head(run, best)).write(partial)
        if init and best and not head and run.spec.kind in SHIPPED:
            # In a quantized target's form it is not the checkpoint that was validated.
            rounded = acceptance_length(run, read_head(partial, run.tensors), "validation")
            outcome["validation_after_export"] = rounded
            if rounded <= run.start()["old_head"]["validation"]:
                remove(partial)
                read_head(init, run.tensors).write(partial)
                outcome["kept_old_head"] = True
        write_outcome(run, outcome, partial)


def training_summary(run: Run) -> dict[str, Any]:
    folder = run.folder
    stored = read_versioned(folder / "outcome.json", OUTCOME_VERSION)
    outcome = {name: value for name, value in stored.items() if name not in ("version", "sha256")}
    key = "validation_acceptance_length"
    curve = [
        {"step": row["step"], "acceptance_length": row[key]} for row in read_metrics(folder) if key in row
    ]
    return outcome | {
        "validation_curve": curve,
        "old_head": run.start()["old_head"],
    }
