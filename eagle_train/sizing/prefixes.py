"""A bounded, uniform sample of the distinct prefixes in any amount of text.

Each byte ends one prefix, and has a hash of it. Prompts that share the prefix share the hash, wherever they lie in
the traffic, so the smallest hashes are a fair sample of the bytes that a store would hold once.
"""

from array import array

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as hash64

KEPT = 2**15
"""Prefixes, which gives a standard error under 1%."""
AT_ONCE = 2**16
_FACTORS = np.random.default_rng(0).integers(2**64, size=AT_ONCE, dtype=np.uint64)
_OFFSETS = _FACTORS.cumsum()
"""So that a zero byte, too, changes the hash."""


class PrefixSample:
    def __init__(self) -> None:
        self._bound = np.uint64(2**64 - 1)
        self._hashes, self._weights, self._owners, self._bytes = (
            array("Q"),
            array("f"),
            array("q"),
            array("B"),
        )

    def add(self, before: int, data: bytes, weights: NDArray[np.float32], owner: int) -> int:
        """`data` follows the text whose hash is `before`. Returns the hash of both."""
        for start in range(0, len(data), AT_ONCE):
            part = data[start : start + AT_ONCE]
            codes = np.frombuffer(part, np.uint8)
            hashes = (codes * _FACTORS[: len(part)]).cumsum()
            hashes += _OFFSETS[: len(part)]
            hashes += np.uint64(before)
            if len(chosen := (hashes < self._bound).nonzero()[0]):
                self._hashes.frombytes(hashes[chosen].tobytes())
                self._weights.frombytes(weights[start + chosen].tobytes())
                self._owners.extend([owner] * len(chosen))
                self._bytes.frombytes(codes[chosen].tobytes())
                if len(self._hashes) > 2 * KEPT:
                    self._thin()
            before = hash64(part, before)
        return before

    def _thin(self) -> None:
        hashes, first = np.unique(self._hashes, return_index=True)
        if len(hashes) > KEPT:
            self._bound = hashes[KEPT]
        for column in (self._hashes, self._weights, self._owners, self._bytes):
            column[:] = array(column.typecode, np.asarray(column)[first[:KEPT]].tobytes())

    def members(self) -> tuple[NDArray[np.int64], NDArray[np.uint8], NDArray[np.float64]]:
        """Each sampled prefix's first owner, its last byte, and the weight of all the bytes that it stands for."""
        self._thin()
        return (
            np.array(self._owners),
            np.array(self._bytes),
            np.array(self._weights, float) * 2**64 / int(self._bound),
        )
