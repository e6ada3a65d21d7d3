"""Export the best checkpoint as the run's head."""

from dataclasses import replace
from typing import Any

from eagle_train.drafts.folder import read_head
from eagle_train.errors import EagleTrainError
from eagle_train.files import read_versioned, write_json
from eagle_train.run.attempt import Run
from eagle_train.training.checkpoints import Checkpoints
from eagle_train.training.tracking import read_metrics

OUTCOME_VERSION = 1


def export(run: Run, steps: int) -> None:
    """Leaves `outcome.json`, then `head/`. A continued head that gained nothing on the validation split stays as it was."""
    init = run.recipe.head.init
    head = read_head(run.folder / "start", run.tensors)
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
        else:
            trained = {name: value.to(head.dtype) for name, value in best.weights.items()}
            head = replace(head, weights=head.weights | trained)
    write_json(run.folder / "outcome.json", {"version": OUTCOME_VERSION, **outcome})
    head.write(run.folder / "head")


def training_summary(run: Run) -> dict[str, Any]:
    folder = run.folder
    outcome = read_versioned(folder / "outcome.json", OUTCOME_VERSION)
    del outcome["version"]
    key = "validation_acceptance_length"
    curve = [
        {"step": row["step"], "acceptance_length": row[key]} for row in read_metrics(folder) if key in row
    ]
    return outcome | {
        "validation_curve": curve,
        "old_head": run.start()["old_head"],
    }
