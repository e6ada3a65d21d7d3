"""The feature store: the target's states, once for each distinct prefix.

A finished sample is written at once as a small file, so a kill loses nothing. Small files are merged into
shards as they add up.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle_train.files import digest, link_or_copy, read_versioned, write_json
from eagle_train.progress import log
from eagle_train.records import Features, Rows, common_prefix
from eagle_train.store.eight_bit import EightBitRows, to_eight_bits
from eagle_train.store.prefixes import PrefixTree
from eagle_train.store.shards import DAMAGE, Record, Shards, StoredSample, write_shard

STORE_VERSION = 1
SHARD_BYTES = 128 << 20
HEADER_BYTES = 2048
"""More than one sample's share of a file's header."""


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.records: dict[str, Record] = {}
        self._paths: dict[str, Path] = {}
        self._prefixes = PrefixTree()
        self._shards = Shards()
        self._loose: dict[Path, int] = {}
        """The small files, and their sizes."""
        self._room = math.inf
        """Bytes left under the cap."""
        self.full = False
        self.fingerprint: dict[str, Any] = {}
        if (folder / "manifest.json").exists():
            self.fingerprint = read_versioned(folder / "manifest.json", STORE_VERSION)["fingerprint"]
            self._scan()

    def begin(self, fingerprint: Mapping[str, Any], most_bytes: float = math.inf) -> None:
        """Record what makes the states. The caller has checked it against any that are here."""
        self.folder.mkdir(exist_ok=True)
        self.fingerprint = dict(fingerprint)
        write_json(self.folder / "manifest.json", {"version": STORE_VERSION, "fingerprint": self.fingerprint})
        self._room = most_bytes - self.size()

    def _scan(self) -> None:
        self.records, self._paths, self._loose, self._prefixes = {}, {}, {}, PrefixTree()
        children = defaultdict(list)
        for path in sorted(self.folder.glob("[!.]*.safetensors"), reverse=True):
            try:
                records = self._shards.records(path)
            except (OSError, *DAMAGE):
                log.warning("%s is damaged. Its states are captured again if they are needed.", path)
                continue
            if path.name.startswith("loose"):
                self._loose[path] = path.stat().st_size
            for record in records:
                children[record.parent].append((record, path))
        # Parents first, so that a sample whose prefix is lost counts as missing.
        ready = children.pop(None, [])
        for record, path in ready:
            if record.key not in self.records:
                self._note(record, path)
                ready += children.pop(record.content, [])

    def _note(self, record: Record, path: Path) -> None:
        self.records[record.key], self._paths[record.key] = record, path
        self._prefixes.add(record)

    def __contains__(self, key: str) -> bool:
        return key in self.records

    def __len__(self) -> int:
        return len(self.records)

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))

    def _tensor(self, record: Record, name: str) -> Tensor:
        return self._shards.tensor(self._paths[record.key], record, name)

    def tokens(self, key: str) -> Tensor:
        return self._tensor(self.records[key], "tokens").long()

    def _aux(self, record: Record, rows: int) -> Rows:
        values = self._tensor(record, "aux")[:rows]
        scaled = "aux_scale" in record.fields
        return EightBitRows(values, self._tensor(record, "aux_scale")[:rows]) if scaled else values

    def rounded(self, aux: Tensor) -> Tensor | EightBitRows:
        """Aux states as this store keeps them."""
        return to_eight_bits(aux) if self.fingerprint.get("store.dtype") == "int8" else aux.bfloat16()

    def read(self, key: str) -> Features:
        """The states are views of the mapped files: they cost nothing until they are used."""
        record = self.records[key]
        pieces, stop = [], record.length - 1
        for owner in self._prefixes.lineage(record):
            if owner.shared < stop:
                pieces.append(self._aux(owner, stop - owner.shared))
                stop = owner.shared
        teacher = {
            name: self._tensor(record, name)
            for name in record.fields
            if name not in ("tokens", "aux", "aux_scale")
        }
        teacher["top_ids"] = teacher["top_ids"].long()
        return Features(key, self.tokens(key), record.prompt_length, tuple(reversed(pieces)), **teacher)

    def release(self) -> None:
        """Unmap the files, once what was read from them is gone, so that their pages stop counting as ours."""
        self._shards.close()

    def _longest_prefix(self, fed: Tensor) -> tuple[str | None, int]:
        """The content of the sample that shares the most leading tokens with `fed`, and how many."""
        parent, shared = None, 0
        while shared < len(fed) and (child := self._prefixes.child(parent, shared, int(fed[shared]))):
            parent, shared = child.content, common_prefix(fed, self.tokens(child.key)[:-1])
        return parent, shared

    def _encode(self, features: Features) -> StoredSample:
        fed = features.tokens[:-1]
        parent, shared = self._longest_prefix(fed)
        aux = self.rounded(torch.cat(features.aux_rows(shared, len(fed))))
        tensors = {
            "tokens": features.tokens.int(),
            **({"aux": aux} if isinstance(aux, Tensor) else {"aux": aux.values, "aux_scale": aux.scales}),
            "top_ids": features.top_ids.int(),
            "top_logprobs": features.top_logprobs.float(),
        }
        if features.final is not None and features.log_norm is not None:
            tensors |= {"final": features.final.bfloat16(), "log_norm": features.log_norm.float()}
        tokens = features.tokens.tolist()
        record = Record(
            key=features.key,
            content=digest(tokens),
            length=len(tokens),
            prompt_length=features.prompt_length,
            parent=parent,
            shared=shared,
            branch=tokens[shared],
            fields=list(tensors),
        )
        return record, tensors

    def add(self, features: Features) -> None:
        """From the first sample that does not fit under the cap, the store is `full` and takes no more."""
        if self.full:
            return
        record, tensors = self._encode(features)
        size = HEADER_BYTES + sum(tensor.nbytes for tensor in tensors.values())
        if size > self._room:
            self.full = True
            return
        alone = size >= SHARD_BYTES // 4
        path = write_shard(self.folder, "shard" if alone else "loose", [(record, tensors)], sync=alone)
        self._note(record, path)
        self._room -= (size := path.stat().st_size)
        if not alone:
            self._loose[path] = size
        if sum(self._loose.values()) >= SHARD_BYTES:
            self.merge()

    def merge(self) -> None:
        """Gather the small files into one shard, if there is room for both at once."""
        if sum(self._loose.values()) <= self._room:
            self._rewrite(list(self._loose))
            self._loose.clear()

    def _rewrite(self, paths: list[Path]) -> None:
        """Replace files by one that holds those of their samples that are still in use."""
        samples = [
            self._shards.sample(path, record)
            for path in paths
            for record in self._shards.records(path)
            if self._paths.get(record.key) == path
        ]
        merged = write_shard(self.folder, "shard", samples, sync=True) if samples else None
        for path in paths:
            if path != merged:
                self._shards.delete(path)
        if merged:
            self._paths |= {record.key: merged for record, _ in samples}

    def remove(self, keys: Collection[str]) -> None:
        """Erase samples. Others that borrowed a prefix from them get their own copy of it first."""
        cap = self._room + self.size()
        self._room, self.full = math.inf, False
        lost = {self.records[key].content for key in keys if key in self}
        heirs = [
            self.read(key)
            for key, record in self.records.items()
            if record.parent in lost and key not in keys
        ]
        stale = {*keys, *(heir.key for heir in heirs)}
        for key in stale:
            self._paths.pop(key, None)
        self._prefixes.remove(stale)
        for heir in heirs:
            self.add(heir)
        self._erase(stale)
        self._scan()
        self._room = cap - self.size()

    def _erase(self, stale: set[str]) -> None:
        """Rewrite the files that hold old copies of these samples. Damaged files might, so they go too."""
        for path in list(self.folder.glob("*.safetensors")):
            try:
                affected = any(record.key in stale for record in self._shards.records(path))
            except DAMAGE:
                self._shards.delete(path)
                continue
            if affected:
                self._rewrite([path])

    def borrow(self, other: "FeatureStore", keys: Iterable[str]) -> None:
        """Take on another store's files by hard links, or where those would not suit, copy `keys`."""
        same_dtype = other.fingerprint.get("store.dtype") == self.fingerprint.get("store.dtype")
        if self._room < math.inf or not same_dtype:
            for key in keys:
                if key in other and key not in self and not self.full:
                    self.add(other.read(key))
            return
        for path in other.folder.glob("[!.]*.safetensors"):
            if not (self.folder / path.name).exists():
                link_or_copy(path, self.folder / path.name)
        self._scan()
