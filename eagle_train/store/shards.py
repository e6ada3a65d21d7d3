"""A shard: a safetensors file of samples, which describes itself in its metadata."""

import json
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle_train.files import atomic, digest

OPEN_AT_ONCE = 64


@dataclass(frozen=True)
class Record:
    """One sample. Its tensors are named `<key>.<field>`."""

    key: str
    content: str
    """A digest of its tokens."""
    length: int
    prompt_length: int
    parent: str | None
    """The content of the sample that holds the aux states of the first `shared` tokens."""
    shared: int
    branch: int
    """The token at `shared`."""
    fields: list[str]


Item = tuple[Record, dict[str, Tensor]]


def write_shard(folder: Path, kind: str, items: Iterable[Item], *, sync: bool) -> Path:
    records = []
    tensors: dict[str, Tensor] = {}
    for record, values in items:
        records.append(asdict(record))
        tensors |= {f"{record.key}.{name}": value.contiguous() for name, value in values.items()}
    path = folder / f"{kind}-{digest(records)}.safetensors"
    with atomic(path, sync=sync) as partial:
        save_file(tensors, partial, {"records": json.dumps(records)})
    return path


class Shards:
    """Memory-mapped reading, with the latest few files kept open."""

    def __init__(self) -> None:
        self._open: OrderedDict[Path, Any] = OrderedDict()

    def _file(self, path: Path) -> Any:
        file = self._open.pop(path, None) or safe_open(path, "pt")
        self._open[path] = file
        while len(self._open) > OPEN_AT_ONCE:
            self._open.popitem(last=False)
        return file

    def records(self, path: Path) -> list[Record]:
        return [Record(**fields) for fields in json.loads(self._file(path).metadata()["records"])]

    def tensor(self, path: Path, record: Record, name: str) -> Tensor:
        return self._file(path).get_tensor(f"{record.key}.{name}")

    def item(self, path: Path, record: Record) -> Item:
        return record, {name: self.tensor(path, record, name) for name in record.fields}

    def close(self) -> None:
        self._open.clear()

    def delete(self, path: Path) -> None:
        self._open.pop(path, None)
        path.unlink(missing_ok=True)
