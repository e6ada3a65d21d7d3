"""A run folder: what it holds, and the settings under which each stage's work stays valid."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.files import PARTIAL, atomic, link_or_copy, read_json, read_versioned, remove, write_json
from eagle_train.recipe.load import load_recipe
from eagle_train.recipe.model import Recipe
from eagle_train.records import Sampling, Split
from eagle_train.store.features import FeatureStore
from eagle_train.store.journal import Journal
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec, parse_target
from eagle_train.target.tensors import TargetTensors, read_tensors

RUN_VERSION = 1
INDEX_VERSION = START_VERSION = 2
UNSET_IN_VERSION_1 = {"train.epochs": 3, "train.weight_decay": 0.0}
"""What these keys mean, when unset, to a run whose `start.json` is of version 1."""
TRAINING_OUTPUTS = (
    "report.json",
    "report.html",
    "head",
    "outcome.json",
    "checkpoints",
    "metrics.jsonl",
    "tensorboard",
    "start",
    "start.json",
)


@dataclass(frozen=True)
class Row:
    """A request's place in the run. It holds none of its text."""

    key: str
    conversation: str
    split: Split
    weight: float
    replay: bool
    source: str = field(compare=False)
    script: str = field(compare=False)
    temperature: float | None = field(default=None, compare=False)
    """None where the logged reply is kept, and in an index of version 1."""


def held_out_first(rows: list[Row]) -> list[Row]:
    """The order in which a capped store is filled: held-out states are read the most often."""
    return sorted(rows, key=lambda row: row.split == "train")


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state: dict[str, Any] = {"version": RUN_VERSION, "recipe": {}, "stages": {}, "forgotten": []}
        self.rows: list[Row] = []
        self.skipped: dict[str, dict[str, Any]] = {}
        """Requests that gave no sample or no states, by key: the `reason`, and whether it is `permanent`."""
        self.sampling: Sampling | None = None
        """The server's defaults when the first reply was made. None if a release that recorded none made it."""
        if self.exists:
            self.state = read_versioned(folder / "run.json", RUN_VERSION)
        if (folder / "index.json").exists():
            index = read_versioned(folder / "index.json", INDEX_VERSION)
            self.sampling = Sampling(**index["sampling"]) if index.get("sampling") else None
            self.rows, self.skipped = [Row(**row) for row in index["rows"]], index["skipped"]

    @classmethod
    def existing(cls, folder: str | Path) -> "Run":
        run = cls(Path(folder).expanduser().resolve())
        if not run.exists:
            raise InputError(
                f"{folder} is not a run folder: it has no run.json", "Give the --out of an earlier run."
            )
        if not run.state["stages"]:
            raise InputError(f"The run in {folder} stopped before it had begun", "Run its command again.")
        return run

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.folder / "run.json")  # noqa: PTH113 (False, not an error, if access is denied)

    @property
    def recipe(self) -> Recipe:
        return load_recipe(None, {}, self.state["recipe"])

    def reusable_recipe(self) -> dict[str, Any]:
        """What `--from` inherits: not what belongs to the run's machines, nor anything that publishes."""
        recipe = {name: keys for name, keys in self.state["recipe"].items() if name not in ("compute", "hub")}
        # A recipe that lacks this key has those defaults written out, though nobody chose them.
        if "noise" not in recipe["train"]:
            recipe["train"] = {
                k: v for k, v in recipe["train"].items() if UNSET_IN_VERSION_1.get(f"train.{k}") != v
            }
        return recipe | {"server": recipe["server"] | {"urls": []}, "eval": recipe["eval"] | {"samples": 0}}

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.folder / "replies.jsonl")

    @cached_property
    def store(self) -> FeatureStore:
        return FeatureStore(self.folder / "features")

    @property
    def has_replies(self) -> bool:
        return (self.folder / "replies.jsonl").exists()

    @property
    def ignores_served_sampling(self) -> bool:
        """Its requests' keys are digests of their bodies' own sampling, without what an engine logged beside them."""
        return self.has_replies and self.sampling is None

    @property
    def training_began(self) -> bool:
        return (self.folder / "start.json").exists()

    def start(self) -> dict[str, Any]:
        return read_versioned(self.folder / "start.json", START_VERSION)

    def check_training(self, now: Mapping[str, Any], fix: str) -> None:
        """A `train` key that the run's release lacked must stay unset."""
        unset = UNSET_IN_VERSION_1 if self.start()["version"] == 1 else {}
        recorded = (
            dict.fromkeys(key for key in now if key.startswith("train.")) | self.state["stages"]["training"]
        )
        made_with, now = (
            {key: unset.get(key) if value is None else value for key, value in keys.items()}
            for keys in (recorded, now)
        )
        self.check(made_with, now, fix)

    @property
    def streams(self) -> bool:
        """Under a disk cap, a reply needs no stored states."""
        return self.state["recipe"].get("store", {}).get("max_gb") is not None

    def sizes(self, key: str) -> tuple[int, int] | None:
        """The prompt's and the reply's length, for a sample that can be trained on."""
        if key in self.skipped:
            return None
        if record := self.store.records.get(key):
            return record.prompt_length, record.length - record.prompt_length
        entry = self.journal.entries.get(key) if self.streams else None
        return (entry.prompt_tokens, entry.reply_tokens) if entry else None

    def tokens(self, key: str) -> Tensor:
        """A sample's ids. The store maps them; the journal, which must be parsed, is for streamed samples."""
        return self.store.tokens(key) if key in self.store else torch.tensor(self.journal.read(key).tokens)

    def has_layers(self, aux_layers: tuple[int, ...]) -> bool:
        return self.store.fingerprint.get("head.aux_layers") == list(aux_layers)

    def save(self) -> None:
        write_json(self.folder / "run.json", self.state)
        rows = [asdict(row) for row in self.rows]
        index = {"rows": rows, "skipped": self.skipped, "sampling": self.sampling and self.sampling.given()}
        write_json(self.folder / "index.json", {"version": INDEX_VERSION, **index}, indent=None)

    def check(self, made_with: Mapping[str, Any], now: Mapping[str, Any], fix: str) -> None:
        """Refuse other settings. A key that an earlier release did not record is no difference."""
        for key, value in made_with.items():
            if now.get(key, value) != value:
                was, wanted = ("unset" if each is None else each for each in (value, now[key]))
                raise InputError(f"{self.folder} was made with {key} = {was}, not {wanted}", fix)

    def target(self, recipe: Recipe) -> TargetSpec | None:
        """The run's own copy of the recipe's target, if it has one."""
        copy, made_with = self.folder / "target", self.state["stages"].get("replies", {})
        if not copy.is_dir() or made_with.get("target.model") != recipe.target.model:
            return None
        name, _, revision = (recipe.target.model or "").partition("@")
        repository = (
            Repository(recipe.target.model or "")
            if Path(name).is_absolute()
            else Repository(name, revision or None)
        )
        configs = (
            read_json(copy / name, "Use a new --out.") for name in ("config.json", "generation_config.json")
        )
        return parse_target(repository, next(configs), next(configs), recipe.target.hf_overrides)

    def tensors(self, target: TargetSpec) -> TargetTensors:
        return read_tensors(target, Repository(str(self.folder / "target")))

    def keep_target(self, source: "TargetTensors | Run") -> None:
        """Copy in the target's configs and three tensors: all that training needs of it."""
        with atomic(self.folder / "target") as partial:
            partial.mkdir()
            if isinstance(source, Run):
                for file in (source.folder / "target").iterdir():
                    link_or_copy(file, partial / file.name)
            else:
                write_json(partial / "config.json", source.spec.config)
                write_json(partial / "generation_config.json", source.spec.generation_config)
                source.save(partial / "model.safetensors")

    def set_training_aside(self) -> Path:
        """Keep the head and its report under `earlier/`, and clear the way for training on other data."""
        kept = self.folder / "earlier" / str(len(list(self.folder.glob("earlier/*"))) + 1)
        for name in TRAINING_OUTPUTS:
            if name in ("head", "report.json", "report.html") and (self.folder / name).exists():
                kept.mkdir(parents=True, exist_ok=True)
                (self.folder / name).rename(kept / name)
            remove(self.folder / name)
        return kept


@contextmanager
def locked(folder: Path) -> Iterator[Run]:
    """Open a run folder for writing, owner-only and for this process alone. One that stays empty is removed."""
    lock, created = filelock.FileLock(folder / ".lock", timeout=0), False
    try:
        created = not folder.exists()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        others = [
            path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "lost+found"
        ]
        if others and not (folder / "run.json").exists():
            raise InputError(
                f"{folder} holds other files, and is not a run folder", "Choose a new or empty --out."
            )
        lock.acquire()
        if folder.stat().st_uid == os.getuid():
            folder.chmod(0o700)
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is working in {folder}", "Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}", "Choose another --out.") from error
    try:
        for leftover in (
            *folder.glob(f".*{PARTIAL}"),
            *folder.glob(f"*/.*{PARTIAL}"),
            *folder.glob("*/.tmp*"),
        ):
            remove(leftover)
        yield Run(folder)
    finally:
        lock.release()
        if created and not (folder / "run.json").exists():
            remove(folder)
