"""Requests' keys by the million: 16 bytes each in an array, where a set of strings would take 130."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

KEY = np.dtype("V16")
Keys = NDArray[Any]
"""Of the type `KEY`."""
Mask = NDArray[np.bool_]
FEWEST_MERGED = 1 << 16


def as_keys(keys: Iterable[str]) -> Keys:
    return np.fromiter(map(bytes.fromhex, keys), KEY)


def as_text(keys: Keys) -> Iterator[str]:
    return (keys.item(at).hex() for at in range(len(keys)))


def short(key: bytes) -> int:
    """A key is a digest, so its first half nearly always tells it from the others."""
    return int.from_bytes(key[:8], "little")


def shorts(keys: Keys) -> NDArray[np.uint64]:
    return np.ascontiguousarray(keys).view("<u8")[::2]


def positions(keys: Keys, among: Keys) -> NDArray[np.int32]:
    """Where each key is, or -1."""
    found = np.full(len(keys), -1, np.int32)
    order, left = (shorts(each).argsort().astype(np.int32) for each in (among, keys))
    known = shorts(among)[order]
    # Searching in order is several times faster, and searching in parts takes less memory.
    for part in np.array_split(left, len(left) // FEWEST_MERGED + 1):
        at = known.searchsorted(shorts(keys[part]))
        while (inside := at < len(known)).any():
            part, at = part[inside], at[inside]
            same = among[order[at]] == keys[part]
            found[part[same]] = order[at[same]]
            again = ~same & (known[at] == shorts(keys[part]))
            part, at = part[again], at[again] + 1
    return found


class Finder:
    """From numbers of 64 bits to places, in 12 bytes for each. Several places may have one number."""

    def __init__(self, numbers: NDArray[np.uint64], places: NDArray[Any]) -> None:
        self._sort(numbers, places)

    def _sort(self, numbers: NDArray[np.uint64], places: NDArray[Any]) -> None:
        order = numbers.argsort()
        self._numbers, self._places = numbers[order], places.astype(np.int32, copy=False)[order]
        self._new: dict[int, list[int]] = defaultdict(list)

    def add(self, number: int, place: int) -> None:
        self._new[number].append(place)
        if len(self._new) >= max(FEWEST_MERGED, len(self._numbers) // 16):
            new = np.array([(key, at) for key, places in self._new.items() for at in places], np.uint64)
            places = np.concatenate([self._places, new[:, 1].astype(np.int32)])
            self._sort(np.concatenate([self._numbers, new[:, 0]]), places)

    def __getitem__(self, number: int) -> Iterator[int]:
        at = int(self._numbers.searchsorted(np.uint64(number)))
        while at < len(self._numbers) and self._numbers.item(at) == number:
            yield self._places.item(at)
            at += 1
        yield from self._new.get(number, ())
