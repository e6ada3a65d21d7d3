"""A block draft: its loss, its drafts and its costs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from eagle_train.drafts.base import Drafter, RowFlops
from eagle_train.drafts.block.blocks import Blocks, draft_shares, to_train
from eagle_train.drafts.block.drafter import BlockDrafter
from eagle_train.drafts.block.flops import row_flops
from eagle_train.drafts.block.forward import over
from eagle_train.drafts.block.memory import step_bytes
from eagle_train.drafts.block.network import Network
from eagle_train.drafts.packing import BatchShape, PackedBatch
from eagle_train.ops.attention import Attention, widen
from eagle_train.ops.loss import RowLoss, TargetsOf, chunk_rows, fused_loss, state_distances
from eagle_train.records import Hyperparameters

SCORED_SLOTS = 8192
"""The most that are computed at once in scoring."""
CONFIDENCE_LOSS = 0.01
"""No other weight learns from it, so this only keeps it out of the loss's curve and the clipping."""


class BlockHead(Network):
    recomputes_attention = True

    def loss_steps(self, hyper: Hyperparameters) -> int:
        return 1

    def loss(
        self,
        batch: PackedBatch,
        targets_of: TargetsOf,
        hyper: Hyperparameters,
        kernel: Attention,
        row_loss: RowLoss,
    ) -> tuple[Tensor, Tensor]:
        """The Markov head gets the true token before each draft, which is its own pick wherever a draft counts."""
        blocks, labelled = to_train(batch, self.spec, hyper)
        states, rows = over(self, batch, kernel)(blocks), labelled.rows
        weights = (labelled.weights / draft_shares(self.spec, hyper).sum()).to(widen(states[:0]).dtype)
        markov_rows, bias = states[:, :0], []
        if self.markov_head is not None:
            markov_rows = self.markov_head.markov_w1(batch.tokens[batch.live[rows]])
            bias = [markov_rows[None], self.markov_head.markov_w2.weight]
        loss, drafts = fused_loss(
            states[None],
            self.lm_head.weight,
            partial(labelled.targets, targets_of),
            weights[None],
            row_loss,
            bias,
        )
        if hyper.state_loss and batch.final is not None:
            loss = loss + hyper.state_loss * (state_distances(states, batch.final[rows]) * weights).sum()
        right = (self.draft_ids[drafts[0]] == batch.labels[rows]).to(weights.dtype)
        if self.confidence_head is not None:
            # Engines verify greedy drafts, so a match with the reply is what they would accept at its temperature.
            sure = widen(self.confidence_head(states.detach(), markov_rows.detach()))
            loss = loss + CONFIDENCE_LOSS * binary_cross_entropy_with_logits(
                sure, right, weights, reduction="sum"
            )
        counted = torch.stack([right * labelled.weights, labelled.weights])
        return loss, counted.new_zeros(2, self.spec.drafts).index_add_(1, labelled.steps, counted)

    def greedy_drafts(self, batch: PackedBatch, ks: Sequence[int], kernel: Attention) -> list[Tensor]:
        """Each k has its own blocks. The Markov head gets the reply's tokens, which right drafts equal."""
        states_of, tokens, found = over(self, batch, kernel), batch.tokens[batch.live], []
        idle, count = self.spec.idle_slots, len(tokens)
        for k in ks:
            drafts = []
            for anchors in np.array_split(np.arange(count), -(-count * (k + idle) // SCORED_SLOTS)):
                blocks = Blocks.whole(anchors, k, idle, tokens.device)
                before_draft = (blocks.anchors + blocks.slots - idle)[blocks.wanted]
                states, previous = states_of(blocks), tokens[before_draft % count]
                rows = chunk_rows(len(self.draft_ids), tokens.device)
                for chunk, before in zip(states.split(rows), previous.split(rows), strict=True):
                    drafts.append(self.after(before, self.lm_head(chunk)).argmax(-1))
            found.append(self.draft_ids[torch.cat(drafts)].view(-1, k).T)
        return found

    def drafter(self, k: int) -> Drafter:
        return BlockDrafter(self, k)

    def weights_read(self, k: int) -> int:
        """One pass. Only the Markov head's output layer is read for each draft."""
        once = self.lm_head.weight.numel() + sum(weight.numel() for weight in self.inner().values())
        return once + k * self.spec.markov_rank * self.spec.draft_vocab_size

    def step_bytes(self, hyper: Hyperparameters, shape: BatchShape, size: int, on_gpu: bool) -> float:
        return step_bytes(self, hyper, shape, size, on_gpu)

    def row_flops(self, hyper: Hyperparameters) -> RowFlops:
        return row_flops(self, hyper)
