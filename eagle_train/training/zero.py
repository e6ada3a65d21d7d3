"""The optimizer step under DeepSpeed's ZeRO 1 and 2.

DeepSpeed clips the gradient and hands each rank a flat slice of every parameter. Our own optimizer then runs
on it, gathering whole matrices for Muon, so the update is that of one process.
"""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor, nn
from torch.nn.functional import pad

from eagle_train.drafts.packing import PackedBatch
from eagle_train.recipe.model import ComputeSettings
from eagle_train.training.backend import Backend
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import Group, HeadOptimizer, Partition
from eagle_train.training.zero_config import zero_config


class _Handover(torch.autograd.Function):
    """A loss whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Kept here too, each would be copied on its way to `.grad`.
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.mul_(d_loss) for gradient in gradients)


class InOneOrder(nn.Module):
    """The objective as DeepSpeed sees it: one node that gives every gradient, whatever the batch.

    ZeRO 2 lays gradients in its buckets in the order in which they arrive, and ranks add their buckets by
    position. The real graph, and so that order, differs with a batch's length and its kind of teacher.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, batch: PackedBatch, scale: float) -> tuple[Tensor, Tensor]:
        """The loss is unscaled, and its gradients are scaled."""
        (loss, counts), parameters = self.objective(batch), list(self.objective.trained().values())
        gradients = list(torch.autograd.grad(loss * scale, parameters, materialize_grads=True))
        return _Handover.apply(loss.detach(), gradients, *parameters), counts


def join_ranks(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> None:
    """Start the process group. DeepSpeed would clone it for the gradients, with NCCL's 10 minutes for a limit."""
    import deepspeed.ops
    from deepspeed.utils import groups

    # On a CPU it would spend minutes compiling this operator, which only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    groups._WORLD_GROUP = dist.new_group(timeout=timeout)


class ZeroPartition(Partition):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def whole(self, piece: Tensor, group: Group) -> Tensor:
        gathered = piece.new_empty(len(piece) * dist.get_world_size(), device=self.device)
        dist.all_gather(list(gathered.split(len(piece))), piece.to(self.device))
        return gathered[: math.prod(group["shape"])].view(group["shape"])

    def piece(self, whole: Tensor, group: Group) -> Tensor:
        (master,) = group["params"]
        own = whole.flatten()[dist.get_rank() * len(master) :][: len(master)]
        return pad(own, (0, len(master) - len(own))).to(master.device)


class ZeroBackend(Backend):
    def _prepare(self, objective: Objective, compute: ComputeSettings) -> None:
        bfloat16 = self.dtype == torch.bfloat16
        plugin = DeepSpeedPlugin(
            hf_ds_config=zero_config(self.hyper.max_grad_norm, compute, bfloat16=bfloat16)
        )
        self.accelerator = Accelerator(deepspeed_plugin=plugin)
        # On a CPU, accelerate takes every rank for the only one.
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        parameters = objective.trained()
        self.optimizer = HeadOptimizer(
            parameters, objective.head.inner(), self.hyper, ZeroPartition(self.device), self.dtype
        )
        masters = {f"weight/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
        self.model, _ = self.accelerator.prepare(InOneOrder(objective), self.optimizer)
        self.optimizer.restore(masters)

    def sum(self, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True)
        dist.all_reduce(values)
        return values

    def _accumulate(self, batch: PackedBatch, scale: float, *, last: bool) -> tuple[Tensor, Tensor]:
        """DeepSpeed averages over ranks, and takes the step itself after the last micro-batch."""
        loss, counts = self.model(batch, scale * self.ranks)
        self.accelerator.sync_gradients = last
        self.accelerator.backward(loss)
        return loss.detach(), counts

    def _update(self) -> Tensor:
        return torch.as_tensor(self.model.get_global_grad_norm())
