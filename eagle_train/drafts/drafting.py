"""What the drafters of all kinds share: a cache of keys and values, and how logits become a chain or a tree."""

import torch
from torch import Tensor

from eagle_train.drafts.base import Drafts, Head
from eagle_train.ops.attention import widen
from eagle_train.ops.sampling import draw

BREADTH = 8
"""At each depth of a tree, this many nodes are expanded, each into this many."""


class Cache:
    """One layer's keys and values. To drop the latest rows, lower `length`."""

    def __init__(self) -> None:
        self.length = 0
        self.buffers: list[Tensor] = []

    def add(self, keys: Tensor, values: Tensor) -> None:
        start, self.length = self.length, self.length + len(keys)
        if not self.buffers or self.length > len(self.buffers[0]):
            old = self.buffers or [keys[:0], values[:0]]
            self.buffers = [
                torch.cat([x[:start], x.new_empty(2 * self.length - start, *x.shape[1:])]) for x in old
            ]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[start : self.length] = new

    def entries(self, start: int = 0) -> list[Tensor]:
        return [buffer[start : self.length] for buffer in self.buffers]


class Picker:
    """A broken head gives poor drafts, never NaN or an id that the target lacks."""

    def __init__(self, head: Head) -> None:
        self.ids, self.vocab_size = head.draft_ids, head.spec.vocab_size
        self.valid = (self.ids >= 0) & (self.ids < self.vocab_size)

    def usable(self, logits: Tensor) -> Tensor:
        return widen(logits).nan_to_num(0.0, 0.0, 0.0).masked_fill(~self.valid, -torch.inf)

    def pick(
        self, logits: Tensor, temperature: float | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor | None]:
        """From usable logits [1, Vd]: a token [1], and if it was sampled, the [V] distribution that it came from."""
        if not temperature:
            return self.ids[logits.argmax(-1)], None
        q = ((logits[0] - logits.max()) / temperature).softmax(-1).float()
        whole = q.new_zeros(self.vocab_size).index_add_(0, self.ids[self.valid], q[self.valid]).cpu()
        return self.ids.new_tensor([draw(whole, generator)]), whole


class Tree:
    """EAGLE-2's dynamic tree: expand the likeliest paths, then keep the `size` likeliest nodes of all."""

    def __init__(self, picker: Picker, root: int, size: int) -> None:
        self.ids, self.size, self.breadth = picker.ids, size, min(BREADTH, size, int(picker.valid.sum()))
        self.tokens, self.parents, self.scores, self.frontier = [root], [-1], [0.0], [0]

    def grow(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From the frontier's usable logits: the next frontier's tokens, and their parents' rows in `logits`."""
        top = logits.log_softmax(-1).topk(self.breadth)
        so_far = top.values.new_tensor([self.scores[node] for node in self.frontier])
        paths = (top.values + so_far[:, None]).flatten()
        found, best = self.ids[top.indices.flatten()], paths.topk(self.breadth).indices
        self.parents += [node for node in self.frontier for _ in range(self.breadth)]
        self.frontier = (best + len(self.tokens)).tolist()
        self.tokens += found.tolist()
        self.scores += paths.tolist()
        return found[best], best // self.breadth

    def pruned(self) -> Drafts:
        # No node is likelier than its parent, and the sort is stable, so every kept node's parent is kept.
        kept = sorted(sorted(range(len(self.tokens)), key=lambda node: -self.scores[node])[: self.size + 1])
        return Drafts(
            [self.tokens[node] for node in kept], [-1] + [kept.index(self.parents[node]) for node in kept[1:]]
        )
