"""A head in training: with the teacher's distribution, and with the kernels of its device."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from eagle_train.drafts.base import Head
from eagle_train.drafts.packing import PackedBatch
from eagle_train.ops.attention import Attention, tiled_attention, widen
from eagle_train.ops.linear import unrounded
from eagle_train.ops.loss import RowLoss, Targets, row_loss
from eagle_train.ops.select import Call, attention_for, loss_for
from eagle_train.records import Hyperparameters


def kernel_for(head: Head, *, gradients: bool = True) -> Attention:
    """The fused attention of the device that the head is on, if it has one that passes its check."""
    weight, spec = head.lm_head.weight, head.spec
    calls = [
        Call(windowed, gradients, head.recomputes_attention)
        for windowed in {window is not None for window in spec.windows}
    ]
    return attention_for(weight.device, weight.dtype, spec.attention_shapes, calls)


class Objective(nn.Module):
    teacher_rows: Tensor
    """[Vd, Ht] the target's output rows for the draft vocabulary."""
    draft_row: Tensor
    """[V] each token's output row, or Vd if it has none."""

    def __init__(self, head: Head, teacher_rows: Tensor, hyper: Hyperparameters) -> None:
        super().__init__()
        self.head, self.hyper = head, hyper
        self.kernel: Attention = tiled_attention
        self.row_loss: RowLoss = row_loss
        head.requires_grad_(requires_grad=False)
        for weight in head.trained(hyper).values():
            weight.requires_grad_()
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
        weight, self.kernel = self.head.lm_head.weight, kernel_for(self.head)
        steps = self.head.loss_steps(self.hyper)
        self.row_loss = loss_for(weight.device, weight.dtype, steps, len(self.teacher_rows))

    def _targets(self, batch: PackedBatch, rows: slice | Tensor) -> Targets:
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
        return self.head.loss(batch, partial(self._targets, batch), self.hyper, self.kernel, self.row_loss)
