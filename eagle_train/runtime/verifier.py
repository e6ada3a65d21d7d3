"""The target at serving time: one pass over a round's drafts, then a cache that keeps only the accepted."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from eagle_train.drafts.base import Drafts
from eagle_train.target.model import CachedSequence, States, TargetModel


class ChainVerifier:
    """Each sequence alone, on any target. Sequences are known by their place at the start."""

    def __init__(self, sequences: Sequence[CachedSequence]) -> None:
        self.sequences = sequences
        self._before: dict[int, int] = {}

    def check(self, drafts: Mapping[int, Drafts]) -> dict[int, States]:
        states = {}
        for index, chain in drafts.items():
            self.sequences[index].snapshot()
            self._before[index] = len(self.sequences[index].tokens)
            states[index] = self.sequences[index].feed(chain.tokens, logits=len(chain.tokens))
        return states

    def keep(self, paths: Mapping[int, list[int]]) -> None:
        """The accepted nodes of the sequences that go on."""
        for index, path in paths.items():
            self.sequences[index].rewind(self._before[index] + len(path))


class TreeVerifier:
    """All sequences' trees in one pass, for a target that `takes_masks`. The cache has holes, which the mask hides."""

    def __init__(self, target: TargetModel, sequences: Sequence[CachedSequence]) -> None:
        self.target, self.cache = target, sequences[0].cache
        self.members = list(range(len(sequences)))
        lengths = torch.tensor([len(sequence.tokens) for sequence in sequences])
        width = int(lengths.max())
        self.positions = torch.arange(width) - (width - lengths)[:, None]
        """[sequences, columns], negative in a hole."""
        for layers in zip(*(sequence.cache.layers for sequence in sequences), strict=True):
            for name in ("keys", "values"):
                parts = (getattr(layer, name) for layer in layers)
                setattr(layers[0], name, torch.cat([pad(x, (0, 0, width - x.shape[2], 0)) for x in parts]))
        self._fed = self.positions[:, :0]

    def _masks(self, lineage: Tensor) -> Tensor | dict[str, Tensor]:
        earlier = (self.positions >= 0)[:, None].expand(-1, lineage.shape[1], -1)
        visible = torch.cat([earlier, lineage], -1)
        distance = self._fed[:, :, None] - torch.cat([self.positions, self._fed], -1)[:, None]
        masks = {
            kind: torch.zeros(visible.shape, dtype=self.target.dtype).masked_fill(
                ~visible | (distance >= window) if window else ~visible, torch.finfo(self.target.dtype).min
            )[:, None]
            for kind, window in self.target.windows.items()
        }
        return masks if len(masks) > 1 else masks.popitem()[1]

    def check(self, drafts: Mapping[int, Drafts]) -> dict[int, States]:
        self._select([self.members.index(index) for index in drafts])
        width = max(len(tree.tokens) for tree in drafts.values())
        tokens = torch.zeros(len(drafts), width, dtype=torch.long)
        lineage = torch.eye(width, dtype=torch.bool).repeat(len(drafts), 1, 1)
        for row, tree in enumerate(drafts.values()):
            size = len(tree.tokens)
            tokens[row, :size], lineage[row, :size, :size] = torch.tensor(tree.tokens), tree.lineage()
        self._fed = self.positions.amax(-1, keepdim=True) + lineage.sum(-1)
        states = self.target.run(
            tokens, self.cache, width, attention_mask=self._masks(lineage), position_ids=self._fed
        )
        parts = (x.split(width) for x in (states.aux, states.final, states.logits))
        return {index: States(*own) for index, *own in zip(drafts, *parts, strict=True)}

    def keep(self, paths: Mapping[int, list[int]]) -> None:
        own = [paths.get(index, []) for index in self.members]
        start, width = self.positions.shape[1], max(map(len, own))
        nodes = torch.tensor([path + [0] * (width - len(path)) for path in own], dtype=torch.long)
        hole = torch.arange(width) >= torch.tensor(list(map(len, own)))[:, None]
        self.positions = torch.cat([self.positions, self._fed.gather(1, nodes).masked_fill(hole, -1)], -1)
        for layer in self.cache.layers:
            for x in layer.keys, layer.values:
                columns = nodes.to(x.device)[:, None, :, None] + start
                x[:, :, start : start + width] = x.take_along_dim(columns, 2)
            layer.keys, layer.values = layer.keys[:, :, : start + width], layer.values[:, :, : start + width]

    def _select(self, rows: list[int]) -> None:
        if len(rows) < len(self.members):
            self.members, self.positions = [self.members[row] for row in rows], self.positions[rows]
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[rows], layer.values[rows]
