"""Training-time test: run the head for several steps on its own states, from every live row at once."""

from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.drafts.packing import PackedBatch
from eagle_train.drafts.steps.network import Network
from eagle_train.ops.attention import Attention, OverContext, merge_chain, over_context
from eagle_train.ops.visibility import Visibility


class UnrollMemory:
    """Step 0's entries are fixed, and seen causally. A later step's entries are seen only by their own row."""

    def __init__(self, kernel: Attention, views: list[Visibility]) -> None:
        self.kernel, self.views = kernel, views
        self.context: OverContext | None = None
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def add(self, keys: Tensor, values: Tensor) -> None:
        if self.context is None:
            self.context = over_context(self.kernel, keys, values)
        else:
            self.keys.append(keys)
            self.values.append(values)

    def attend(self, queries: Tensor) -> Tensor:
        assert self.context is not None
        out, lse = self.context(queries, self.views[len(self.keys)])
        return merge_chain(out, lse, queries, self.keys, self.values) if self.keys else out


def unroll(head: Network, batch: PackedBatch, steps: int, kernel: Attention) -> Tensor:
    """[S, R, H]: the output layer's input at each step, by the row at which the draft starts.

    Steps past the end of a reply run on a neighbour's tokens, so that shapes stay fixed. Callers mask them.
    """
    window = head.spec.sliding_window
    view = Visibility(batch.live, batch.ends, batch.positions, window)
    views = [replace(view, window=window - step) if window else view for step in range(steps)]
    every_row = replace(view, rows=torch.arange(len(batch.ends), device=batch.ends.device))
    memories = [UnrollMemory(kernel, [every_row, *views[1:]]) for _ in head.stack[:-1]] + [
        UnrollMemory(kernel, views)
    ]

    state, hidden = head.outputs(head.start(batch.tokens, batch.aux, batch.positions, memories, batch.live))
    states, positions = [state], batch.positions[batch.live]
    for step in range(1, steps):
        state, hidden = head.outputs(
            head.step(batch.labels.roll(1 - step), hidden, positions + step, memories)
        )
        states.append(state)
    return torch.stack(states)
