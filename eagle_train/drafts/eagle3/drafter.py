"""The head at serving time: a KV cache of the target's accepted positions, and drafts as a chain or a tree."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from eagle_train.drafts.base import Drafts
from eagle_train.drafts.eagle3.network import Network
from eagle_train.ops.attention import tiled_attention, widen
from eagle_train.ops.devices import without_cudnn
from eagle_train.ops.sampling import draw
from eagle_train.ops.visibility import Visibility

BREADTH = 8
"""At each depth of a tree, this many nodes are expanded, each into this many."""


class CachedMemory:
    def __init__(self, window: int | None) -> None:
        self.window = window
        self.length = 0
        self.buffers: list[Tensor] = []
        self.visible: Tensor | None = None
        """[queries, length], while the latest rows are a tree's nodes."""

    def add(self, keys: Tensor, values: Tensor) -> None:
        start, self.length = self.length, self.length + len(keys)
        if not self.buffers or self.length > len(self.buffers[0]):
            old = self.buffers or [keys[:0], values[:0]]
            self.buffers = [
                torch.cat([x[:start], x.new_empty(2 * self.length - start, *x.shape[1:])]) for x in old
            ]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[start : self.length] = new

    @without_cudnn()
    def attend(self, queries: Tensor) -> Tensor:
        """The queries are those of the latest rows."""
        keys, values = (buffer[: self.length] for buffer in self.buffers)
        if self.visible is not None:
            q, k, v = (x.transpose(0, 1) for x in (queries, keys, values))
            return scaled_dot_product_attention(q, k, v, self.visible, scale=1.0, enable_gqa=True).transpose(
                0, 1
            )
        if len(queries) == 1:
            grouped = queries[0].unflatten(0, (keys.shape[1], -1))
            keys, values = (x[-(self.window or self.length) :].transpose(0, 1) for x in (keys, values))
            return scaled_dot_product_attention(grouped, keys, values, scale=1.0).flatten(0, 1)[None]
        positions = torch.arange(self.length, device=keys.device)
        view = Visibility(
            positions[-len(queries) :], torch.full_like(positions, self.length), positions, self.window
        )
        return tiled_attention(queries, keys, values, view)[0]


class Eagle3Drafter:
    def __init__(self, head: Network) -> None:
        self.head, self.device = head, head.fc.weight.device
        self.memories = [CachedMemory(head.spec.sliding_window) for _ in head.stack]
        self.length = 0
        self.invalid = (head.draft_ids < 0) | (head.draft_ids >= head.spec.vocab_size)

    def _take_in(self, aux: Tensor, following: list[int]) -> Tensor:
        for memory in self.memories:
            memory.length, memory.visible = self.length, None
        positions = torch.arange(self.length, self.length + len(following), device=self.device)
        self.length += len(following)
        tokens, last = torch.tensor(following, device=self.device), positions[-1:] - positions[0]
        return self.head.start(tokens, aux.to(self.device), positions, self.memories, last)

    def _step(self, tokens: Tensor, hidden: Tensor, depth: int) -> Tensor:
        positions = torch.full_like(tokens, self.length - 1 + depth)
        return self.head.step(tokens, hidden, positions, self.memories)

    def _predict(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and the next state. A broken head gives poor drafts, never NaN or an id that the target lacks."""
        state, hidden = self.head.outputs(residual)
        logits = widen(self.head.lm_head(state)).nan_to_num(0.0, 0.0, 0.0)
        return logits.masked_fill(self.invalid, -torch.inf), hidden

    def chain(
        self,
        aux: Tensor,
        following: list[int],
        depth: int,
        temperature: float | None,
        generator: torch.Generator,
    ) -> Drafts:
        ids, residual = self.head.draft_ids, self._take_in(aux, following)
        tokens, drawn_from = [], {}
        for step in range(depth):
            logits, hidden = self._predict(residual)
            if temperature:
                q = ((logits[0] - logits.max()) / temperature).softmax(-1).float()
                whole = q.new_zeros(self.head.spec.vocab_size).index_add_(
                    0, ids[~self.invalid], q[~self.invalid]
                )
                drawn_from[step] = whole.cpu()
                tokens.append(ids.new_tensor([draw(drawn_from[step], generator)]))
            else:
                tokens.append(ids[logits.argmax(-1)])
            if step + 1 < depth:
                residual = self._step(tokens[-1], hidden, step + 1)
        return Drafts([following[-1], *torch.cat(tokens).tolist()], list(range(-1, depth)), drawn_from)

    def tree(self, aux: Tensor, following: list[int], depth: int, size: int) -> Drafts:
        """EAGLE-2's dynamic tree: expand the likeliest paths, then keep the `size` likeliest nodes of all."""
        residual, breadth = self._take_in(aux, following), min(BREADTH, size, int((~self.invalid).sum()))
        tokens, parents, scores = [following[-1]], [-1], [0.0]
        frontier, key_positions = [0], torch.arange(self.length, device=self.device)
        visible = torch.ones(1, self.length, dtype=torch.bool, device=self.device)
        for step in range(1, depth + 1):
            logits, hidden = self._predict(residual)
            top = logits.log_softmax(-1).topk(breadth)
            paths = (
                top.values + top.values.new_tensor([scores[node] for node in frontier])[:, None]
            ).flatten()
            found, best = self.head.draft_ids[top.indices.flatten()], paths.topk(breadth).indices
            parents += [node for node in frontier for _ in range(breadth)]
            frontier = (best + len(tokens)).tolist()
            tokens += found.tolist()
            scores += paths.tolist()
            if step < depth:
                position, window = self.length - 1 + step, self.head.spec.sliding_window
                own = torch.eye(breadth, dtype=torch.bool, device=self.device)
                visible = torch.cat([visible[best // breadth], own], -1)
                key_positions = torch.cat([key_positions, torch.full_like(best, position)])
                for memory in self.memories:
                    memory.visible = visible & (position - key_positions < window) if window else visible
                residual = self._step(found[best], hidden[best // breadth], step)
        # No node is likelier than its parent, and the sort is stable, so every kept node's parent is kept.
        kept = sorted(sorted(range(len(tokens)), key=lambda node: -scores[node])[: size + 1])
        return Drafts(
            [tokens[node] for node in kept], [-1] + [kept.index(parents[node]) for node in kept[1:]]
        )
