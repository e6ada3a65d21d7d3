"""Which keys each query may see, in a batch that is packed as a prefix tree."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

QUERY_TILE = 128
KEY_TILE = 2048


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor | slice
    hidden: Tensor | None
    """[queries, keys] bool, or None where every pair is visible."""


@dataclass(frozen=True, eq=False)
class Visibility:
    """Rows are a tree's nodes in depth-first order, so a query sees row j exactly if j <= its row < ends[j].

    Samples that merely lie end to end are the special case of a tree without branches.
    """

    rows: Tensor
    """[R] the row at which each query stands."""
    ends: Tensor
    """[N] the row after the last of each row's descendants."""
    positions: Tensor
    """[N] each row's position in its sample."""
    window: int | None = None
    """A key must lie fewer than this many positions before the query's row."""

    def allows(self, rows: Tensor, keys: Tensor) -> Tensor:
        """Whether queries at `rows` see `keys`; the two broadcast."""
        visible = (keys <= rows) & (rows < self.ends[keys])
        if self.window is not None:
            visible = visible & (self.positions[rows] - self.positions[keys] < self.window)
        return visible

    def dense(self) -> Tensor:
        """[R, N] bool."""
        return self.allows(self.rows[:, None], torch.arange(len(self.ends), device=self.rows.device))

    @cached_property
    def tiles(self) -> list[Tile]:
        """Blocks that cover every visible pair once, and little else."""
        tiles = []
        for start in range(0, len(self.rows), QUERY_TILE):
            queries = slice(start, start + QUERY_TILE)
            rows = self.rows[queries]
            near = self.ends[: int(rows.max()) + 1] > rows.min()
            if self.window is not None:
                near &= self.positions[: len(near)] > self.positions[rows].min() - self.window
            for keys in near.nonzero().flatten().split(KEY_TILE):
                hidden = ~self.allows(rows[:, None], keys)
                first, last = int(keys[0]), int(keys[-1])
                span = slice(first, last + 1) if last - first + 1 == len(keys) else keys
                tiles.append(Tile(queries, span, hidden if hidden.any() else None))
        return tiles
