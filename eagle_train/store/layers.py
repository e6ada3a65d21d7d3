"""One sample's states of some layers, out of states of more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle_train.records import Features


@dataclass(frozen=True)
class _Picked:
    layers: Sequence[int]
    sources: Sequence[Features]

    def __len__(self) -> int:
        return len(self.sources[0].tokens) - 1

    def __getitem__(self, rows: slice, /) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        columns: dict[int, Tensor] = {}
        for source in self.sources:
            states = torch.cat(source.aux_rows(start, stop)).chunk(len(source.layers), 1)
            columns |= zip(source.layers, states, strict=True)
        return torch.cat([columns[layer] for layer in self.layers], 1)


def with_layers(layers: tuple[int, ...], *sources: Features) -> Features:
    """`sources` are of one sample, and have those layers between them. Nothing is copied until it is sliced."""
    first = sources[0]
    if first.layers in ((), layers):
        return first
    return replace(first, aux=(_Picked(layers, sources),), layers=layers)
