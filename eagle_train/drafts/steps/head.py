"""The loss and the drafts of such a head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle_train.drafts.base import Drafter
from eagle_train.drafts.packing import PackedBatch
from eagle_train.drafts.steps.drafter import StepDrafter
from eagle_train.drafts.steps.network import Network
from eagle_train.drafts.steps.unroll import unroll
from eagle_train.ops.attention import Attention, widen
from eagle_train.ops.loss import RowLoss, TargetsOf, chunk_rows, fused_loss, state_distances
from eagle_train.records import Hyperparameters


def _by_label(x: Tensor) -> Tensor:
    """Move step j of [S, R, ...] on by j rows, so that a column's steps all predict the same token."""
    return torch.stack([rows.roll(step, 0) for step, rows in enumerate(x)])


class StepHead(Network):
    def loss(
        self,
        batch: PackedBatch,
        targets_of: TargetsOf,
        hyper: Hyperparameters,
        kernel: Attention,
        row_loss: RowLoss,
    ) -> tuple[Tensor, Tensor]:
        states = _by_label(unroll(self, batch, hyper.unroll, kernel))
        labelled = _by_label(batch.has_label(hyper.unroll))
        mask = labelled.to(widen(states[:, :0]).dtype)
        shares = [hyper.step_decay**step for step in range(hyper.unroll)]
        weights = torch.stack([row * (share / sum(shares)) for row, share in zip(mask, shares, strict=True)])
        loss, drafts = fused_loss(states, self.lm_head.weight, targets_of, weights, row_loss)
        if hyper.state_loss and batch.final is not None:
            loss = loss + hyper.state_loss * (state_distances(states, batch.final) * weights).sum()
        right = (self.draft_ids[drafts] == batch.labels) & labelled
        return loss, torch.stack([right.sum(1), labelled.sum(1)])

    def greedy_drafts(self, batch: PackedBatch, ks: Sequence[int], kernel: Attention) -> list[Tensor]:
        """While drafts are right they equal the reply's tokens, so the training unroll computes them exactly."""
        states = unroll(self, batch, max(ks), kernel).flatten(0, 1)
        chunks = states.split(chunk_rows(len(self.draft_ids), states.device))
        drafts = self.draft_ids[torch.cat([self.lm_head(chunk).argmax(-1) for chunk in chunks])]
        return [drafts.view(max(ks), -1)[:k] for k in ks]

    def drafter(self, k: int) -> Drafter:
        return StepDrafter(self)
