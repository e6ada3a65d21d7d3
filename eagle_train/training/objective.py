"""The loss of one packed batch."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from eagle_train.head.network import Head
from eagle_train.ops.attention import Attention, tiled_attention, widen
from eagle_train.ops.linear import unrounded
from eagle_train.ops.loss import RowLoss, Targets, fused_loss, row_loss
from eagle_train.ops.select import loss_for
from eagle_train.training.method import Method
from eagle_train.training.packing import PackedBatch
from eagle_train.training.unroll import by_label, has_label, kernel_for, unroll


def _distances(states: Tensor, final: Tensor) -> Tensor:
    """[S, R] squared, and relative to the target's state. 0 on rows that have none, and so hold zeros."""
    size = widen(final).square().sum(-1)
    return (widen(states) - final).square().sum(-1) * torch.where(size > 0, 1 / size, 0)


class Objective(nn.Module):
    teacher_rows: Tensor
    """[Vd, Ht] the target's output rows for the draft vocabulary."""
    draft_row: Tensor
    """[V] each token's output row, or Vd if it has none."""

    def __init__(self, head: Head, teacher_rows: Tensor, method: Method) -> None:
        super().__init__()
        self.head, self.method = head, method
        self.kernel: Attention = tiled_attention
        self.row_loss: RowLoss = row_loss
        head.lm_head.requires_grad_(not method.freeze_output)
        weights = [method.step_decay**step for step in range(method.unroll)]
        self.step_weights = [weight / sum(weights) for weight in weights]
        size = len(head.draft_ids)
        draft_row = torch.full((head.spec.vocab_size,), size).index_put(
            (head.draft_ids.cpu(),), torch.arange(size)
        )
        self.register_buffer("teacher_rows", teacher_rows, persistent=False)
        self.register_buffer("draft_row", draft_row, persistent=False)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.head.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.trained().items():
            weight.copy_(weights[name])

    def fuse(self) -> None:
        """Take the fused kernels of the device that the head is on, where they pass their checks."""
        weight, self.kernel = self.head.fc.weight, kernel_for(self.head)
        self.row_loss = loss_for(weight.device, weight.dtype, self.method.unroll, len(self.teacher_rows))

    def _targets(self, batch: PackedBatch, rows: slice) -> Targets:
        dense = None
        if batch.final is not None and batch.log_norm is not None:
            logits = unrounded(batch.final[rows], self.teacher_rows)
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
        loss, drafts = fused_loss(
            states, self.head.lm_head.weight, partial(self._targets, batch), weights, self.row_loss
        )
        if self.method.state_loss and batch.final is not None:
            loss = loss + self.method.state_loss * (_distances(states, batch.final) * weights).sum()
        right = (self.head.draft_ids[drafts] == batch.labels) & labelled
        return loss, torch.stack([right.sum(1), labelled.sum(1)])
