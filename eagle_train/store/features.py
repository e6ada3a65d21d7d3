"""The feature store: the target's states, once for each distinct prefix.

A finished sample is appended to a shard and then recorded, so a kill loses nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle_train.files import atomic, link_or_copy, read_versioned, write_json
from eagle_train.progress import log
from eagle_train.records import Features, Sample, TopLogprobs
from eagle_train.store import version_1
from eagle_train.store.damage import Damaged
from eagle_train.store.eight_bit import EightBitRows, to_eight_bits
from eagle_train.store.keys import Keys, Mask, as_text, positions
from eagle_train.store.samples import Samples
from eagle_train.store.shards import Shards
from eagle_train.store.states import as_notes, aux_tensors, teacher_tensors
from eagle_train.store.table import LOST, PREFIX, SAMPLE, Record
from eagle_train.store.tree import TokenTree
from eagle_train.store.upkeep import Upkeep

STORE_VERSION = 2
MOST_HEIRS_TRIED = 16
"""If so many in a row are not wanted, few are, and it is quicker to remove all the others at once."""
RECORD_BYTES = 1024
"""More than a sample's record and notes take, apart from its checksums."""


class FeatureStore(Samples):
    """Opening one changes nothing. `begin` makes it ready to be added to, and `upgrade` to be removed from."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._most_bytes = folder, math.inf
        self._room = math.inf
        """Bytes left under the cap."""
        self.full = False
        self._open()

    def _open(self) -> None:
        path = self.folder / "manifest.json"
        manifest = read_versioned(path, STORE_VERSION) if path.exists() else {}
        self.fingerprint: dict[str, Any] = manifest.get("fingerprint", {})
        self.tree = TokenTree(self.folder, nameless=manifest.get("version") == 1)
        names = version_1.list_states(self.tree) if self.tree.nameless else manifest.get("old_names", [])
        self._shards = Shards(self.folder, self.tree.damage, names)
        self._states = Upkeep(self.tree, self._shards)

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.fingerprint.get("head.aux_layers", ()))

    def _write_manifest(self, folder: Path, **more: Any) -> None:
        write_json(
            folder / "manifest.json", {"version": STORE_VERSION, "fingerprint": self.fingerprint, **more}
        )

    def upgrade(self) -> None:
        """Files of version 1 are read once for their checksums, and renamed. A kill at any point is resumed."""
        if self.tree.nameless:
            tree = TokenTree(self.folder)
            self._write_manifest(self.folder, old_names=version_1.list_states(tree))
            self._open()
        if self._shards.old_names:
            self._shards.take_new_names()
            self._write_manifest(self.folder)
            self._open()
            self._states.erase()

    def begin(self, fingerprint: Mapping[str, Any], most_bytes: float = math.inf) -> None:
        """Record what makes the states. The caller has checked it against any that are here."""
        self.upgrade()
        self.tidy()
        self.folder.mkdir(exist_ok=True)
        self.fingerprint, self._most_bytes = dict(fingerprint), most_bytes
        self._write_manifest(self.folder)
        self._count_room()

    def tidy(self) -> None:
        self._states.tidy()

    def _count_room(self) -> None:
        self._room, self.full = self._most_bytes - self.size(), False

    def size(self) -> int:
        return int(self._states.shard_ends().sum()) + self.tree.size()

    def in_oldest_shards(self, keys: Keys, size: float) -> Mask:
        """Which of `keys` are in the first shards that have any of them, and that make up so many bytes."""
        places, ends = self.places(keys), self._states.shard_ends()
        shard = np.append(self.tree.table.columns("shard")[0], 0)[places]
        numbers = np.unique(shard[shard > 0])
        return np.isin(shard, numbers[: ends[numbers].cumsum().searchsorted(size) + 1])

    def rounded(self, aux: Tensor) -> Tensor | EightBitRows:
        """Aux states as this store keeps them."""
        return to_eight_bits(aux) if self.fingerprint.get("store.dtype") == "int8" else aux.bfloat16()

    def open(self, key: str) -> Features:
        """Its aux states are read, and checked, only when they are sliced. Any thread may do this."""
        return self._states.features(self.record(key))

    def top_logprobs(self, key: str) -> Tensor:
        """[G, K], without reading the states."""
        record = self.record(key)
        return self._shards.read(record.shard, self._states.extents(record)["top_logprobs"])

    def read(self, key: str) -> Features:
        features = self.open(key)
        return replace(features, aux=tuple(piece[:] for piece in features.aux))

    def _tensors(self, features: Features, start: int, stop: int, *, teacher: bool) -> dict[str, Tensor]:
        aux = aux_tensors(self.rounded(torch.cat(features.aux_rows(start, stop))))
        return aux | (teacher_tensors(features) if teacher else {})

    def _written(self, record: Record, tensors: dict[str, Tensor]) -> tuple[Record, bytes]:
        if not self._shards.has_room(sum(tensor.nbytes for tensor in tensors.values())):
            self._shards.close()
            self.tree.sync()
        notes = as_notes(self._shards.append(tensors))
        return record._replace(
            shard=self._shards.last, end=self._shards.end, flags=record.flags & ~LOST
        ), notes

    def add(self, features: Features) -> None:
        """From the first sample that does not fit under the cap, the store is `full`, and takes only lost states."""
        tokens = features.tokens.numpy().astype(np.int32)
        if record := self.tree.table.find(features.key):
            if np.array_equal(tokens, self.tree.tokens(record)):
                self._refill(record, features)
                return
            self._remove(np.arange(self.tree.table.places) == record.place)
        if self.full:
            return
        way, shared = self.tree.locate(tokens)
        tensors = self._tensors(features, shared, len(tokens) - 1, teacher=True)
        size, before = sum(tensor.nbytes for tensor in tensors.values()), self.tree.size()
        if size + size // 10_000 + tokens[shared:].nbytes + RECORD_BYTES > self._room:
            self.full = True
            return
        record = Record(
            bytes.fromhex(features.key), shared=shared, prompt_length=features.prompt_length, flags=SAMPLE
        )
        record, notes = self._written(record, tensors)
        self.tree.add(record, tokens, way, notes)
        self._room -= size + self.tree.size() - before

    def _refill(self, record: Record, features: Features) -> None:
        """Lost states keep their place in the tree, so the samples that borrow from them are not captured again."""
        for owner, count in self.tree.lineage(record):
            whole = owner is record or (owner.flags & PREFIX and owner.shared + count == owner.length - 1)
            if owner.flags & LOST and whole:
                tensors = self._tensors(features, owner.shared, owner.length - 1, teacher=owner is record)
                refilled, notes = self._written(owner, tensors)
                self.tree.replace(refilled, self.tree.own(owner), notes)

    def sync(self) -> None:
        self._shards.sync()
        self.tree.sync()

    def mend(self, wanted: Keys) -> None:
        """Drop what is damaged. Afterwards all that is `lost` is among `wanted`, which can be captured again."""
        self._states.drop_damaged_shards()
        for _ in range(MOST_HEIRS_TRIED):
            if not len(lost := self.lost()) or not len(unwanted := lost[positions(lost, wanted) < 0]):
                return
            self.remove(unwanted)  # A prefix of theirs that others need is then lost in their place.
        self.keep_only(wanted)

    def sample(self, key: str) -> Sample:
        """As the journal had it, but for the marks that only the report counts."""
        record, top = self.record(key), None
        tokens = self.tree.tokens(record).tolist()
        if not record.flags & LOST and (features := self.open(key)).final is None:
            top = TopLogprobs(features.top_ids.tolist(), features.top_logprobs.tolist())
        return Sample(key, tokens[: record.prompt_length], tokens[record.prompt_length :], top=top)

    def lost(self) -> Keys:
        """Samples that are here, and must be added again."""
        return self._states.lost()

    def _remove(self, doomed: Mask) -> None:
        self._states.remove(doomed)
        self._count_room()

    def remove(self, keys: Keys) -> None:
        """Erase samples. A prefix that others borrow from them stays where it is."""
        self._remove(self.among(keys))

    def keep_only(self, keys: Keys) -> None:
        self._remove(~self.among(keys))

    def borrow(self, other: "FeatureStore", keys: Keys) -> None:
        """Take on another store's shards by hard links, or where those would not suit, copy `keys`."""
        same_dtype = other.fingerprint.get("store.dtype") == self.fingerprint.get("store.dtype")
        same_disk = other.folder.stat().st_dev == self.folder.stat().st_dev and not self.folder.is_mount()
        if same_dtype and same_disk and self._most_bytes == math.inf and not len(self):
            self._link(other)
            return
        causes = set()
        for key in as_text(keys[other.has(keys) & ~self.has(keys)]):
            if self.full:
                break
            try:
                self.add(other.open(key))
            except Damaged as error:
                causes.add(error.cause)
        for cause in sorted(causes):
            log.warning("%s, so its states are captured again.", cause)

    def _link(self, other: "FeatureStore") -> None:
        with atomic(self.folder.resolve(), sync=False) as partial:
            partial.mkdir()
            self._write_manifest(partial, **({"version": 1} if other.tree.nameless else {}))
            if not other.tree.nameless:
                other.tree.copy_to(partial)
            for number in range(1, len(other._states.shard_ends())):
                if (path := other._shards.path(number)).exists():
                    home = path if other.tree.nameless else other._shards.home(number)
                    link = partial / home.relative_to(other.folder)
                    link.parent.mkdir(exist_ok=True)
                    link_or_copy(path, link)
        self._open()
        self.begin(self.fingerprint)
