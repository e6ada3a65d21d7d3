"""Damage is found by whoever reads, which may be a rank on another node, and mended by whoever holds the run."""

from contextlib import suppress
from pathlib import Path

from eagle_train.errors import EagleTrainError
from eagle_train.files import remove


class Damaged(EagleTrainError):
    """A stored file does not hold what was written to it."""


class DamageNotes:
    """An empty file in `damaged/` for each file that is to be checked. A folder of an older format gets none."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder / "damaged"

    def error(self, path: Path) -> Damaged:
        if self._folder:
            with suppress(OSError):  # The folder may be another user's.
                self._folder.mkdir(exist_ok=True)
                (self._folder / path.name).touch()
        return Damaged(
            f"{path} is damaged", "Repeat that run's command, which makes again what the file held."
        )

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*")) if self._folder else []

    def clear(self, name: str) -> None:
        if self._folder:
            remove(self._folder / name)
