"""Grouping and looking up, on arrays of hashes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle_train.traffic.index import Hashes, Mask, Numbers


def scramble(hashes: Hashes, salt: int) -> Hashes:
    """Hashes that are independent of those under any other salt (SplitMix64's finaliser)."""
    value = hashes + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


def starts(ordered: NDArray[Any]) -> Mask:
    """Where each run of equal values begins."""
    mask = np.ones(len(ordered), bool)
    mask[1:] = ordered[1:] != ordered[:-1]
    return mask


def best(group: NDArray[Any], *preferences: NDArray[Any]) -> Numbers:
    """The position of each group's least member by `preferences`, else its first. In order of group."""
    order = np.lexsort((*reversed(preferences), group))
    return order[starts(group[order])]


def rank(group: NDArray[Any], *preferences: NDArray[Any]) -> Numbers:
    """Each member's place within its group by `preferences`, from 0."""
    order = np.lexsort((*reversed(preferences), group))
    positions = np.arange(len(group))
    ranks = np.empty(len(group), np.intp)
    ranks[order] = positions - np.maximum.accumulate(np.where(starts(group[order]), positions, 0))
    return ranks


def find(ordered: Hashes, queries: Hashes) -> Numbers:
    """Where each query is in `ordered`, or -1. On hashes, `np.isin` is many times slower."""
    if not len(ordered):
        return np.full(len(queries), -1)
    at = np.minimum(np.searchsorted(ordered, queries), len(ordered) - 1)
    return np.where(ordered[at] == queries, at, -1)


def copies(values: NDArray[Any]) -> Numbers:
    """For each value, how often it occurs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]
