"""The head at serving time: a KV cache of the target's accepted positions, and a chain of greedy drafts."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from eagle_train.head.network import Head
from eagle_train.ops.attention import tiled_attention
from eagle_train.ops.visibility import Visibility


class CachedMemory:
    def __init__(self, window: int | None) -> None:
        self.window = window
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

    def attend(self, queries: Tensor) -> Tensor:
        """The queries are those of the latest rows."""
        keys, values = (buffer[: self.length] for buffer in self.buffers)
        if len(queries) == 1:
            grouped = queries[0].unflatten(0, (keys.shape[1], -1))
            keys, values = (x[-(self.window or self.length) :].transpose(0, 1) for x in (keys, values))
            return scaled_dot_product_attention(grouped, keys, values, scale=1.0).flatten(0, 1)[None]
        positions = torch.arange(self.length, device=keys.device)
        view = Visibility(
            positions[-len(queries) :], torch.full_like(positions, self.length), positions, self.window
        )
        return tiled_attention(queries, keys, values, view)[0]


class Drafter:
    def __init__(self, head: Head) -> None:
        self.head = head
        self.memories = [CachedMemory(head.spec.sliding_window) for _ in head.stack]
        self.length = 0

    def draft(self, aux: Tensor, following: list[int], count: int) -> list[int]:
        """Take in the target's states for newly accepted positions, each with its next token, and draft."""
        head, device = self.head, self.head.fc.weight.device
        for memory in self.memories:
            memory.length = self.length
        positions = torch.arange(self.length, self.length + len(following), device=device)
        self.length += len(following)
        last = positions[-1:] - positions[0]
        residual = head.start(
            torch.tensor(following, device=device), aux.to(device), positions, self.memories, last
        )
        drafts = []
        for step in range(1, count + 1):
            state, hidden = head.outputs(residual)
            drafts.append(head.draft_ids[head.lm_head(state).argmax(-1)])
            if step < count:
                residual = head.step(drafts[-1], hidden, positions[-1:] + step, self.memories)
        return torch.cat(drafts).tolist() if drafts else []
