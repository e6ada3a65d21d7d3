"""Shards: files of tensors' bytes, one after another. Whoever wrote a tensor keeps its `Extent`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from eagle_train.store.damage import DamageNotes
from eagle_train.store.raw import RawFile

SHARD_BYTES = 128 << 20
SHARDS_IN_A_FOLDER = 1000
SUFFIX = ".shard"
CHECKED_BYTES = 1 << 20
"""Each block of rows of up to this size has a checksum, so that a prefix is read without the rest."""
DIGITS = 8


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def _sums(data: Any, block_bytes: int) -> str:
    starts = range(0, len(data), block_bytes)
    return "".join(xxhash.xxh3_64_hexdigest(data[at : at + block_bytes])[:DIGITS] for at in starts)


class Extent(NamedTuple):
    offset: int
    dtype: str
    shape: Sequence[int]
    sums: str | None
    """None in a store of version 1."""

    @property
    def row_bytes(self) -> int:
        return getattr(torch, self.dtype).itemsize * (self.shape[1] if len(self.shape) > 1 else 1)

    @property
    def block_rows(self) -> int:
        return max(1, CHECKED_BYTES // self.row_bytes)

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes

    def sums_of(self, rows: Tensor) -> str:
        """The rows begin with a block."""
        return _sums(_bytes_of(rows), self.block_rows * self.row_bytes) if len(rows) else ""

    def blocks(self, at_once: int = 64) -> Iterator[slice]:
        step = at_once * self.block_rows
        return (slice(at, at + step) for at in range(0, self.shape[0], step))


class Shards:
    """They are numbered from 1. One is appended to only by the process that began it, so runs can share it."""

    def __init__(self, folder: Path, damage: DamageNotes, old_names: Sequence[str] = ()) -> None:
        """The first shards may still have their `old_names`."""
        self.folder, self.damage, self.old_names = folder, damage, old_names
        self.last = self.end = 0
        self._open: RawFile | None = None

    def home(self, number: int) -> Path:
        return self.folder / f"{number // SHARDS_IN_A_FOLDER:04}" / f"{number:07}{SUFFIX}"

    def path(self, number: int) -> Path:
        if number <= len(self.old_names) and (old := self.folder / self.old_names[number - 1]).exists():
            return old
        return self.home(number)

    def take_new_names(self) -> None:
        for number in range(1, len(self.old_names) + 1):
            self.home(number).parent.mkdir(exist_ok=True)
            if (path := self.path(number)) != self.home(number):
                path.rename(self.home(number))

    def on_disk(self, first: int = 0) -> list[int]:
        """The numbers from `first` on."""
        folders = (path for path in self.folder.glob("[0-9]*") if path.name.isdigit())
        later = (folder for folder in folders if int(folder.name) >= first // SHARDS_IN_A_FOLDER)
        names = (path.stem for folder in later for path in folder.glob(f"[0-9]*{SUFFIX}"))
        return sorted(int(name) for name in names if name.isdigit() and int(name) >= first)

    def has_room(self, size: int) -> bool:
        return self._open is not None and self.end + size <= SHARD_BYTES

    def append(self, tensors: dict[str, Tensor]) -> dict[str, Extent]:
        """To shard `last`, which is a new one if the last was closed."""
        if self._open is None:
            self.last, self.end = self.last + 1, 0
            self.home(self.last).parent.mkdir(exist_ok=True)
            self.home(self.last).touch(exist_ok=False)
            self._open = RawFile(self.home(self.last))
        extents = {}
        for name, tensor in tensors.items():
            extent = Extent(self.end, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), None)
            data = _bytes_of(tensor) if len(tensor) else b""
            self._open.write(self.end, data)
            extents[name] = extent._replace(sums=_sums(data, extent.block_rows * extent.row_bytes))
            self.end += len(data)
        return extents

    def sync(self) -> None:
        if self._open:
            self._open.sync()

    def close(self) -> None:
        self.sync()
        self._open = None

    def read(self, number: int, extent: Extent, rows: slice = slice(None)) -> Tensor:
        """Rows that have passed their checksums. They are copied, as a map would fault on a file cut short."""
        (start, stop, _), block = rows.indices(extent.shape[0]), extent.block_rows
        dtype = getattr(torch, extent.dtype)
        if start >= stop:
            return torch.empty(0, *extent.shape[1:], dtype=dtype)
        first, last = start // block, -(-stop // block)
        data = np.empty((min(last * block, extent.shape[0]) - first * block) * extent.row_bytes, np.uint8)
        path = self.path(number)
        try:
            with path.open("rb") as stream:
                stream.seek(extent.offset + first * block * extent.row_bytes)
                whole = stream.readinto(data.data) == len(data)
        except FileNotFoundError:
            whole = False
        except OSError as error:  # It may pass, so the shard is not removed for it.
            error.filename = str(path)
            raise
        expected = extent.sums and extent.sums[first * DIGITS : last * DIGITS]
        if not whole or (expected and _sums(data, block * extent.row_bytes) != expected):
            raise self.damage.error(path)
        tensor = torch.from_numpy(data).view(dtype).view(-1, *extent.shape[1:])
        return tensor[start - first * block : stop - first * block]

    def shortened(self, number: int, extent: Extent, rows: int) -> Extent:
        """Its first rows."""
        whole = rows // extent.block_rows
        last = extent.sums_of(self.read(number, extent, slice(whole * extent.block_rows, rows)))
        return extent._replace(
            shape=(rows, *extent.shape[1:]), sums=(extent.sums or "")[: whole * DIGITS] + last
        )
