"""Which keys each query may see, in a batch that is packed as a prefix tree."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

QUERY_TILE = 128
KEY_TILE = 512
"""On a CPU, so that a tile's scores stay in its cache. Elsewhere each tile costs launches, and has four times as many."""


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor | slice
    hidden: Tensor | None
    """[queries, the last keys] bool. All queries see the keys before those, or all keys where this is None."""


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
    """A key must lie fewer than this many positions before the query."""
    ahead: Tensor | None = None
    """[R] how many positions each query stands past its row, as a block's slots do."""

    @property
    def query_positions(self) -> Tensor:
        return self.positions[self.rows] if self.ahead is None else self.positions[self.rows] + self.ahead

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether the queries with these indices see `keys`; the two broadcast."""
        rows = self.rows[queries]
        visible = (keys <= rows) & (rows < self.ends[keys])
        if self.window is not None:
            at = self.positions[rows] if self.ahead is None else self.positions[rows] + self.ahead[queries]
            visible = visible & (at - self.positions[keys] < self.window)
        return visible

    def dense(self) -> Tensor:
        """[R, N] bool."""
        queries, keys = (torch.arange(len(x), device=x.device) for x in (self.rows, self.ends))
        return self.allows(queries[:, None], keys)

    @cached_property
    def tiles(self) -> list[Tile]:
        """Blocks that cover every visible pair once, and little else."""
        tiles, indices = [], torch.arange(len(self.rows), device=self.rows.device)
        for start in range(0, len(self.rows), QUERY_TILE):
            queries = slice(start, start + QUERY_TILE)
            rows = self.rows[queries]
            near = self.ends[: int(rows.max()) + 1] > rows.min()
            if self.window is not None:
                near &= self.positions[: len(near)] > self.positions[rows].min() - self.window
            for keys in near.nonzero().flatten().split(KEY_TILE if rows.is_cpu else 4 * KEY_TILE):
                hidden = ~self.allows(indices[queries, None], keys)
                first, last = int(keys[0]), int(keys[-1])
                span = slice(first, last + 1) if last - first + 1 == len(keys) else keys
                partly = hidden.any(0).nonzero()
                tiles.append(
                    Tile(queries, span, hidden[:, int(partly[0]) :].clone() if len(partly) else None)
                )
        return tiles
