"""The head at serving time: a KV cache of the target's accepted positions, and drafts as a chain or a tree."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from eagle_train.drafts.base import Drafts
from eagle_train.drafts.drafting import Cache, Picker, Tree
from eagle_train.drafts.steps.network import Network
from eagle_train.ops.attention import tiled_attention
from eagle_train.ops.devices import without_cudnn
from eagle_train.ops.visibility import Visibility


class CachedMemory(Cache):
    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.visible: Tensor | None = None
        """[queries, length], while the latest rows are a tree's nodes."""

    @without_cudnn()
    def attend(self, queries: Tensor) -> Tensor:
        """The queries are those of the latest rows."""
        keys, values = self.entries()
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


class StepDrafter:
    def __init__(self, head: Network) -> None:
        self.head, self.device = head, head.lm_head.weight.device
        self.memories = [CachedMemory(head.spec.sliding_window) for _ in head.stack]
        self.length = 0
        self.picker = Picker(head)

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
        """Logits and the next state."""
        state, hidden = self.head.outputs(residual)
        return self.picker.usable(self.head.lm_head(state)), hidden

    def chain(
        self,
        aux: Tensor,
        following: list[int],
        depth: int,
        temperature: float | None,
        generator: torch.Generator,
    ) -> Drafts:
        residual, tokens, drawn_from = self._take_in(aux, following), [], {}
        for step in range(depth):
            logits, hidden = self._predict(residual)
            token, distribution = self.picker.pick(logits, temperature, generator)
            tokens.append(token)
            if distribution is not None:
                drawn_from[step] = distribution
            if step + 1 < depth:
                residual = self._step(tokens[-1], hidden, step + 1)
        return Drafts([following[-1], *torch.cat(tokens).tolist()], list(range(-1, depth)), drawn_from)

    def tree(self, aux: Tensor, following: list[int], depth: int, size: int) -> Drafts:
        residual, tree = self._take_in(aux, following), Tree(self.picker, following[-1], size)
        key_positions = torch.arange(self.length, device=self.device)
        visible = torch.ones(1, self.length, dtype=torch.bool, device=self.device)
        for step in range(1, depth + 1):
            logits, hidden = self._predict(residual)
            tokens, parents = tree.grow(logits)
            if step < depth:
                position, window = self.length - 1 + step, self.head.spec.sliding_window
                own = torch.eye(len(tokens), dtype=torch.bool, device=self.device)
                visible = torch.cat([visible[parents], own], -1)
                key_positions = torch.cat([key_positions, torch.full_like(tokens, position)])
                for memory in self.memories:
                    memory.visible = visible & (position - key_positions < window) if window else visible
                residual = self._step(tokens, hidden[parents], step)
        return tree.pruned()
