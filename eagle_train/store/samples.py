"""What the journal and the feature store have in common: samples, found by key."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from eagle_train.store.keys import Keys, Mask, as_text, positions
from eagle_train.store.table import SAMPLE, Record
from eagle_train.store.tree import TokenTree


class Samples:
    tree: TokenTree

    def __contains__(self, key: str) -> bool:
        return self.tree.table.find(key) is not None

    def __len__(self) -> int:
        return self.tree.table.samples

    def __iter__(self) -> Iterator[str]:
        """The keys, in the order in which they came."""
        keys, flags = self.tree.table.columns("key", "flags")
        return as_text(keys[flags & SAMPLE > 0])

    def record(self, key: str) -> Record:
        if (record := self.tree.table.find(key)) is None:
            raise KeyError(key)
        return record

    def places(self, keys: Keys) -> NDArray[np.int32]:
        """Each key's record, or -1."""
        return positions(keys, self.tree.table.columns("key")[0])

    def has(self, keys: Keys) -> Mask:
        return self.places(keys) >= 0

    def among(self, keys: Keys) -> Mask:
        """For each record, whether its key is one of these."""
        return positions(self.tree.table.columns("key")[0], keys) >= 0
