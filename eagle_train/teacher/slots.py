"""A KV cache for a batch whose members come and go.

Sequences are right-aligned in preallocated buffers, so a decoding step writes one column and copies nothing.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

SPARE_COLUMNS = 32


class _Layer(DynamicLayer):
    def __init__(self, slots: "Slots", like: Any) -> None:
        super().__init__()
        self.slots = slots
        self.buffers = [x.new_empty(0, x.shape[1], 0, x.shape[3]) for x in (like.keys, like.values)]
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, end = len(self.slots.lengths), self.slots.end
        for buffer, new in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:rows, :, end : end + 1] = new
        keys, values = (buffer[:rows, :, end - self.slots.width : end + 1] for buffer in self.buffers)
        return keys, values

    def get_seq_length(self) -> int:
        return self.slots.width


class Slots:
    def __init__(self, like: Any, max_rows: int, max_bytes: int) -> None:
        """`like` is any filled cache of the model."""
        self.layers = [_Layer(self, layer) for layer in like.layers]
        self.cache = Cache(layers=self.layers)
        self.lengths: list[int] = []
        self.end = 0
        per_token = sum(x[0, :, 0].nbytes for layer in like.layers for x in (layer.keys, layer.values))
        self._max_rows, self._max_cells = max_rows, max_bytes // per_token

    @property
    def width(self) -> int:
        return max(self.lengths, default=0)

    def capacity(self, width: int) -> int:
        """How many sequences fit at this width. One always does."""
        return max(1, min(self._max_rows, self._max_cells // (width + SPARE_COLUMNS)))

    def _reallocate(self, end: int) -> None:
        rows, width = len(self.lengths), self.width
        room = max(rows + 1, min(self.capacity(end), 2 * rows + 8))
        for layer in self.layers:
            for index, old in enumerate(layer.buffers):
                new = old.new_zeros(room, old.shape[1], end + SPARE_COLUMNS, old.shape[3])
                new[:rows, :, end - width : end] = old[:rows, :, self.end - width : self.end]
                layer.buffers[index] = new
        self.end = end

    def add(self, single: Any, length: int) -> None:
        """Copy in the cache of one sequence, as the last row."""
        row = len(self.lengths)
        if length > self.end or row == len(self.layers[0].buffers[0]):
            self._reallocate(max(length, self.width))
        for layer, source in zip(self.layers, single.layers, strict=True):
            for buffer, states in zip(layer.buffers, (source.keys, source.values), strict=True):
                buffer[row, :, : self.end - length] = 0
                buffer[row, :, self.end - length : self.end] = states[0]
        self.lengths.append(length)

    def drop(self, row: int) -> None:
        """Free a row. The last row takes its place."""
        last = len(self.lengths) - 1
        if row != last:
            for layer in self.layers:
                for buffer in layer.buffers:
                    buffer[row] = buffer[last]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()

    def begin_step(self) -> dict[str, Tensor]:
        """Make room for one more token in each row, and give the model's inputs for it."""
        if self.end == self.layers[0].buffers[0].shape[2]:
            self._reallocate(self.width)
        lengths = torch.tensor(self.lengths)[:, None]
        return {
            "position_ids": lengths,
            "attention_mask": torch.arange(self.width + 1) >= self.width - lengths,
        }

    def end_step(self) -> None:
        self.end += 1
        self.lengths = [length + 1 for length in self.lengths]
