"""Read named tensors from a checkpoint, touching only the shards that hold them."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from eagle_train.errors import InputError, first_line
from eagle_train.target.repository import Repository

FILE_NAMES = "model.safetensors", "pytorch_model.bin"


class Weights(Mapping[str, Tensor]):
    def __init__(self, repository: Repository, *, every_file: bool = False) -> None:
        """With `every_file`, a folder that has no index is read as vLLM reads it."""
        self.repository = repository
        self._shard = cache(lambda name: _open(repository.require(name)))
        self._files, self._index_file = self._index()
        if every_file and repository.local and not self._index_file:
            for path in sorted(Path(repository.name).glob("*.safetensors")):
                self._files |= dict.fromkeys(self._shard(path.name).keys(), path.name)

    def _index(self) -> tuple[dict[str, str], str | None]:
        """Each tensor's file, and the index that says so."""
        for name in FILE_NAMES:
            if index := self.repository.json(f"{name}.index.json", optional=True):
                return dict(index.get("weight_map", {})), f"{name}.index.json"
            if self.repository.find(name):
                return dict.fromkeys(self._shard(name).keys(), name), None
        raise InputError(
            f"{self.repository} has no weights", f"It needs {' or '.join(FILE_NAMES)}, or an index of shards."
        )

    def files(self) -> list[str]:
        """The shards, and their index if there is one."""
        return [*sorted(set(self._files.values())), *filter(None, [self._index_file])]

    def __getitem__(self, key: str) -> Tensor:
        shard = self._shard(self._files[key])
        if key not in shard.keys():  # noqa: SIM118 (a safetensors file is not a dict)
            raise InputError(
                f"{self._files[key]} of {self.repository} lacks {key}", "Download the model again."
            )
        return shard[key] if isinstance(shard, dict) else shard.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _open(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safe_open(path, "pt")
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {name: value for name, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:  # A damaged pickle can raise anything.
        reason = "it holds more than weights" if "weights_only" in str(error) else first_line(error)
        raise InputError(
            f"Cannot read {path}: {reason}", "Download it again, or save it as safetensors."
        ) from error
