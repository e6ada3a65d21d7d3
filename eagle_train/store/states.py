"""A sample's states: which tensors a shard holds of it, and how they are read back."""

from dataclasses import dataclass

import orjson
import torch
from torch import Tensor

from eagle_train.records import Features
from eagle_train.store.eight_bit import EightBitRows
from eagle_train.store.shards import Extent, Shards
from eagle_train.store.table import LOST, Record
from eagle_train.store.tree import TokenTree

AUX = "aux_scale", "aux"
"""They come first, so that a removed sample's prefix is kept by cutting its end off."""


def aux_tensors(aux: Tensor | EightBitRows) -> dict[str, Tensor]:
    return {"aux": aux} if isinstance(aux, Tensor) else {"aux_scale": aux.scales, "aux": aux.values}


def teacher_tensors(features: Features) -> dict[str, Tensor]:
    tensors = {"top_ids": features.top_ids.int(), "top_logprobs": features.top_logprobs.float()}
    if features.final is not None and features.log_norm is not None:
        tensors |= {"final": features.final.bfloat16(), "log_norm": features.log_norm.float()}
    return tensors


def as_notes(extents: dict[str, Extent]) -> bytes:
    return orjson.dumps(extents, default=tuple)


@dataclass(frozen=True)
class States:
    tree: TokenTree
    shards: Shards

    def extents(self, record: Record) -> dict[str, Extent]:
        if record.flags & LOST:
            raise self.tree.damage.error(self.shards.path(record.shard))
        return {name: Extent(*fields) for name, fields in orjson.loads(self.tree.notes(record)).items()}

    def features(self, record: Record) -> Features:
        """Aux states are read when they are sliced, so the samples of a batch read a shared prefix once."""
        owners = self.tree.lineage(record)
        aux = tuple(_AuxRows(self, owner, count - (owner is record)) for owner, count in owners)
        teacher = {
            name: self.shards.read(record.shard, extent)
            for name, extent in self.extents(record).items()
            if name not in AUX
        }
        teacher["top_ids"] = teacher["top_ids"].long()
        tokens = torch.from_numpy(self.tree.joined(owners)).long()
        return Features(record.key.hex(), tokens, record.prompt_length, aux, **teacher, layers=())


@dataclass(frozen=True)
class _AuxRows:
    states: States
    record: Record
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> Tensor:
        rows, extents = slice(*rows.indices(self.count)), self.states.extents(self.record)
        *scales, values = (
            self.states.shards.read(self.record.shard, extents[name], rows) for name in AUX if name in extents
        )
        return EightBitRows(values, *scales)[:] if scales else values
