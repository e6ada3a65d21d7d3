"""What the journal and the store hold of each of a run's requests."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from eagle_train.store.features import FeatureStore
from eagle_train.store.journal import Journal
from eagle_train.store.keys import Keys, Mask


@dataclass(frozen=True)
class Holdings:
    """A row for each request of the index."""

    answered: Mask
    captured: Mask
    prompt_tokens: NDArray[np.int32]
    reply_tokens: NDArray[np.int32]
    flags: NDArray[np.uint8]
    """Those of its record in the journal."""

    @classmethod
    def of(cls, keys: Keys, journal: Journal, store: FeatureStore) -> Self:
        prompt, length = np.zeros(len(keys), np.int32), np.zeros(len(keys), np.int32)
        flags = np.zeros(len(keys), np.uint8)
        held = []
        for samples, more in (journal, {"flags": flags}), (store, {}):
            places = samples.places(keys)
            held.append(here := places >= 0)
            wanted: dict[str, NDArray[Any]] = {"prompt_length": prompt, "length": length, **more}
            for ours, theirs in zip(wanted.values(), samples.tree.table.columns(*wanted), strict=True):
                ours[here] = theirs[places[here]]
        return cls(held[0], held[1], prompt, length - prompt, flags)
