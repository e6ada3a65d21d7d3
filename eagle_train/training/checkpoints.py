"""Checkpoints: one safetensors file a step, with whole tensors by parameter name, so any ranks can load it.

The step number fixes the rate, the place in the data and the noise. Frozen weights are left out.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle_train.files import atomic, check_version
from eagle_train.progress import log, waiting

CHECKPOINT_VERSION = 1
WEIGHT = "weight/"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    validation: float | None
    """The acceptance length on the validation split, if this step was measured."""
    tensors: dict[str, Tensor]

    @property
    def weights(self) -> dict[str, Tensor]:
        return {
            name.removeprefix(WEIGHT): value
            for name, value in self.tensors.items()
            if name.startswith(WEIGHT)
        }


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().data, checksum)
    return checksum


@waiting("a checkpoint to be written")
def _write(path: Path, saved: Checkpoint) -> None:
    notes = {
        "version": CHECKPOINT_VERSION,
        "step": saved.step,
        "validation": saved.validation,
        "crc32": _checksum(saved.tensors),
    }
    with atomic(path) as partial:
        save_file(saved.tensors, partial, {"checkpoint": json.dumps(notes)})


@waiting("a checkpoint to be read", any_rank=True)
def _read(path: Path) -> Checkpoint | None:
    try:
        file: Any = safe_open(path, "pt")
        notes = json.loads(file.metadata()["checkpoint"])
        check_version(path, notes["version"], CHECKPOINT_VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if _checksum(tensors) == notes["crc32"]:
            return Checkpoint(notes["step"], notes["validation"], tensors)
    except (SafetensorError, ValueError, KeyError, TypeError):
        pass
    log.warning("The checkpoint %s is damaged, and is passed over.", path)
    return None


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 2) -> None:
        self.folder, self.keep = folder, keep

    def _steps(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def latest(self) -> Checkpoint | None:
        return next(filter(None, map(_read, self._steps())), None)

    def best(self) -> Checkpoint | None:
        path = self.folder / "best.safetensors"
        return _read(path) if path.exists() else None

    def save(self, saved: Checkpoint, *, best: bool) -> None:
        self.folder.mkdir(exist_ok=True)
        if best:
            weights = {WEIGHT + name: value for name, value in saved.weights.items()}
            _write(self.folder / "best.safetensors", Checkpoint(saved.step, saved.validation, weights))
        path = self.folder / f"step-{saved.step:08d}.safetensors"
        _write(path, saved)
        # Later ones are those that a resume found damaged.
        kept = [other for other in self._steps() if other <= path][: self.keep]
        for other in set(self._steps()) - set(kept):
            other.unlink()
