"""The samples that a run trains on, as columns: a rank holds a few numbers for each, and no objects."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    key: str
    conversation: int
    prompt_tokens: int
    supervised: int
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Examples:
    """A conversation's turns lie together, and have its number."""

    key: NDArray[np.void]
    """The 16 bytes of each request's key."""
    conversation: NDArray[np.int32]
    prompt_tokens: NDArray[np.int32]
    supervised: NDArray[np.int32]
    weight: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.key)

    def __iter__(self) -> Iterator[Example]:
        for at in range(len(self)):
            key, *numbers = (column.item(at) for column in self._columns())
            yield Example(key.hex(), *numbers)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(*(column[rows] for column in self._columns()))

    def hex_keys(self) -> list[str]:
        return [key.hex() for key in self.key.tolist()]

    def _columns(self) -> list[NDArray[Any]]:
        return [getattr(self, field.name) for field in fields(self)]
