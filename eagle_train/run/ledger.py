"""`generations.json`: the heads that a refreshed run has had, and how far its traffic has been taken in."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from eagle_train.errors import InputError
from eagle_train.files import read_versioned, write_json

LEDGER, GENERATIONS, LEDGER_VERSION = "generations.json", "generations", 1


@dataclass
class Generation:
    number: int
    parent: int | None
    """The one that it continues."""
    intake: int
    """The last whose traffic it was trained on."""
    made: str
    target: str
    status: Literal["promoted", "rejected", "forgotten"] = "promoted"
    reason: str = ""
    before: float | None = None
    after: float | None = None
    """Its parent's acceptance length and its own, on the held-out traffic that was new to both."""
    old_before: float | None = None
    old_after: float | None = None
    """The same on the earlier held-out traffic."""


@dataclass
class Ledger:
    home: Path
    current: int | None = 1
    """None once `forget` has taken every head away."""
    intakes: int = 0
    """Those that are closed. Requests of a later one are of a refresh that was stopped."""
    due: bool = False
    """A generation is to be trained, however little is new."""
    new_target: bool = False
    """No generation has yet been trained on the present target's states."""
    stamp: str | None = None
    """Of the logs and settings that were last dealt with."""
    generations: list[Generation] = field(default_factory=list)
    scores: list[dict[str, Any]] = field(default_factory=list)
    """On held-out traffic: the `rounds` and `acceptance_length` of a `generation`, by `intake` and `date`."""

    @classmethod
    def of(cls, home: Path) -> Self:
        """Empty for a run that has not been refreshed."""
        if not (path := home / LEDGER).exists():
            return cls(home)
        stored = read_versioned(path, LEDGER_VERSION)
        del stored["version"]
        try:
            stored["generations"] = [Generation(**each) for each in stored["generations"]]
            return cls(home, **stored)
        except (TypeError, KeyError) as error:
            raise InputError(f"{path} is not as eagle-train wrote it", "Restore the file.") from error

    def save(self) -> None:
        stored = asdict(self)
        del stored["home"]
        write_json(self.home / LEDGER, {"version": LEDGER_VERSION, **stored})

    def __getitem__(self, number: int) -> Generation:
        return self.generations[number - 1]

    def folder(self, number: int) -> Path:
        return self.home / GENERATIONS / str(number)

    def is_kept(self, number: int) -> bool:
        return (
            0 < number <= len(self.generations)
            and self[number].status != "forgotten"
            and (self.folder(number) / "head").is_dir()
        )

    @property
    def current_folder(self) -> Path | None:
        """Where the current head is, with its report."""
        if not self.generations:
            return self.home
        return self.folder(self.current) if self.current else None

    @property
    def next_folder(self) -> Path:
        """It exists while that generation is being trained."""
        return self.folder(len(self.generations) + 1)

    @property
    def learned(self) -> int:
        """Later intakes are new to the current head."""
        if not self.generations:
            return 0
        return self[self.current].intake if self.current and not self.new_target else -1

    def note(self, generation: int, intake: int, by_date: list[dict[str, Any]]) -> None:
        """`by_date` is as in a report."""
        whose = {"generation": generation, "intake": intake}
        self.scores = [row for row in self.scores if not whose.items() <= row.items()] + [
            whose
            | {"date": row["name"], "rounds": row["rounds"], "acceptance_length": row["acceptance_length"]}
            for row in by_date
        ]
