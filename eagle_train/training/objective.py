"""The loss of one packed batch."""

from functools import partial

import torch
from torch import Tensor, nn

from eagle_train.head.network import Head
from eagle_train.ops.attention import Attention, widen
from eagle_train.ops.linear import linear
from eagle_train.ops.loss import Targets, fused_loss
from eagle_train.training.packing import PackedBatch
from eagle_train.training.unroll import by_label, has_label, unroll


class Objective(nn.Module):
    teacher_rows: Tensor
    """[Vd, Ht] the target's output rows for the draft vocabulary."""
    draft_row: Tensor
    """[V] each token's output row, or Vd if it has none."""

    def __init__(self, head: Head, teacher_rows: Tensor, steps: int, decay: float, kernel: Attention) -> None:
        super().__init__()
        self.head, self.kernel = head, kernel
        self.step_weights = [decay**step / sum(decay**j for j in range(steps)) for step in range(steps)]
        size = len(head.draft_ids)
        draft_row = torch.full((head.spec.vocab_size,), size).index_put(
            (head.draft_ids.cpu(),), torch.arange(size)
        )
        self.register_buffer("teacher_rows", teacher_rows, persistent=False)
        self.register_buffer("draft_row", draft_row, persistent=False)

    def _targets(self, batch: PackedBatch, rows: slice) -> Targets:
        dense = None
        if batch.final is not None and batch.log_norm is not None:
            logits = widen(linear(batch.final[rows].to(self.teacher_rows.dtype), self.teacher_rows))
            dense = logits.sub_(batch.log_norm[rows, None]).exp_()
            if not batch.sparse:
                return Targets(dense)
        top = batch.top_logprobs[rows].to(widen(self.teacher_rows[:1]).dtype).exp()
        spread = top.new_zeros(len(top), len(self.teacher_rows) + 1)
        listed = spread.scatter_add_(1, self.draft_row[batch.top_ids[rows]], top)[:, :-1]
        rest = (1 - top.sum(-1)).clamp(min=0) * (top[:, 0] > 0)
        return Targets(listed if dense is None else listed + dense, rest)

    def forward(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """The loss, summed over rows; and [2, S]: each step's drafts that equal the reply, and its labels."""
        steps = len(self.step_weights)
        states = by_label(unroll(self.head, batch, steps, self.kernel))
        labelled = by_label(has_label(batch, steps))
        mask = labelled.to(widen(states[:, :0]).dtype)
        weights = torch.stack([row * weight for row, weight in zip(mask, self.step_weights, strict=True)])
        loss, drafts = fused_loss(states, self.head.lm_head.weight, partial(self._targets, batch), weights)
        right = (self.head.draft_ids[drafts] == batch.labels) & labelled
        return loss, torch.stack([right.sum(1), labelled.sum(1)])
