"""Metrics: always to a local JSONL file, and to wandb or TensorBoard on request. Only numbers are sent."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from eagle_train.errors import first_line
from eagle_train.files import atomic
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe

Sink = tuple[Callable[[int, Mapping[str, float]], object], Callable[[], object]]
"""How to send one step's metrics, and how to close."""
PATHS = "head.init", "compute.deepspeed_config"
"""wandb learns only whether these are set."""


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows


def _wandb(folder: Path, recipe: Recipe, run_id: str) -> Sink:
    import wandb

    # By default wandb uploads the command line, the console, the code, the packages and system statistics.
    private = wandb.Settings(
        console="off",
        disable_code=True,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        silent=True,
    )
    settings = recipe.flat("head", "train", "compute")
    run = wandb.init(
        project=recipe.tracking.wandb_project,
        id=run_id,
        resume="allow",
        dir=folder,
        config=settings | {key: bool(settings[key]) for key in PATHS},
        settings=private,
    )
    # Steps that a resume repeats would be refused as wandb's own step numbers.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log({"step": step, **values}), run.finish


def _tensorboard(folder: Path, step: int) -> Sink:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def send(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return send, writer.close


class Tracker:
    def __init__(self, folder: Path, recipe: Recipe, run_id: str, step: int) -> None:
        """Steps after `step` are about to be repeated, so their rows are dropped."""
        self.path = folder / "metrics.jsonl"
        rows = [row for row in read_metrics(folder) if row["step"] <= step]
        with atomic(self.path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._sinks: dict[str, Sink] = {}
        if recipe.tracking.wandb_project:
            self._attempt("wandb", lambda: self._sinks.update(wandb=_wandb(folder, recipe, run_id)))
        if recipe.tracking.tensorboard:
            self._attempt("tensorboard", lambda: self._sinks.update(tensorboard=_tensorboard(folder, step)))

    def _attempt(self, name: str, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:  # No tracker may stop training.
            self._sinks.pop(name, None)
            reason = f"install the `{name}` extra" if isinstance(error, ImportError) else first_line(error)
            log.warning("%s is off: %s. Metrics still go to %s.", name, reason, self.path)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps({"step": step, **values}) + "\n")
        for name, (send, _) in list(self._sinks.items()):
            self._attempt(name, send, step, values)

    def close(self) -> None:
        for name, (_, close) in list(self._sinks.items()):
            self._attempt(name, close)
