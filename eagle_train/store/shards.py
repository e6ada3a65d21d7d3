"""A shard: a safetensors file of samples, which describes itself in its metadata."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle_train.files import atomic, digest

OPEN_AT_ONCE = 64
DAMAGE = (SafetensorError, ValueError, KeyError, TypeError)
"""What reading a damaged shard raises."""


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


StoredSample = tuple[Record, dict[str, Tensor]]


def write_shard(folder: Path, kind: str, samples: Iterable[StoredSample], *, sync: bool) -> Path:
    records = []
    tensors: dict[str, Tensor] = {}
    for record, values in samples:
        records.append(asdict(record))
        tensors |= {f"{record.key}.{name}": value.contiguous() for name, value in values.items()}
    path = folder / f"{kind}-{digest(records)}.safetensors"
    with atomic(path, sync=sync) as partial:
        save_file(tensors, partial, {"records": json.dumps(records)})
    return path


class Shards:
    """Memory-mapped reading, with the latest few files kept open."""

    def __init__(self) -> None:
        self._file = lru_cache(OPEN_AT_ONCE)(lambda path: safe_open(path, "pt"))

    def records(self, path: Path) -> list[Record]:
        return [Record(**fields) for fields in json.loads(self._file(path).metadata()["records"])]

    def tensor(self, path: Path, record: Record, name: str) -> Tensor:
        return self._file(path).get_tensor(f"{record.key}.{name}")

    def sample(self, path: Path, record: Record) -> StoredSample:
        return record, {name: self.tensor(path, record, name) for name in record.fields}

    def close(self) -> None:
        self._file.cache_clear()

    def delete(self, path: Path) -> None:
        self.close()
        path.unlink(missing_ok=True)
