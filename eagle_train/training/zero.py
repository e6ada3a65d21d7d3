"""The optimizer step under DeepSpeed's ZeRO 1 and 2.

DeepSpeed clips the gradient and hands each rank a flat slice of the parameters. Our own optimizer then runs
on it. Each of Muon's matrices is gathered on one rank, so the update is that of one process.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor, nn

from eagle_train.drafts.packing import PackedBatch
from eagle_train.progress import waiting
from eagle_train.recipe.model import ComputeSettings
from eagle_train.training.backend import Backend
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import HeadOptimizer, Partition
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


@waiting("the ranks to connect to each other")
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
    """DeepSpeed makes the parameters views of one flat tensor, and gives each rank an equal slice of it.

    So a rank has all of some parameters, an end of up to two, and an empty piece of the rest.
    """

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self.parameters, self.device = parameters, device
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def _cuts(self, name: str) -> list[int]:
        """Where in the parameter each rank's piece begins, and then its end."""
        parameter = self.parameters[name]
        flat = parameter.untyped_storage().nbytes() // parameter.element_size()
        offset = int(parameter.storage_offset())
        starts = (rank * flat // self.ranks - offset for rank in range(self.ranks + 1))
        return [min(max(start, 0), parameter.numel()) for start in starts]

    def split(self, names: Sequence[str], held: Sequence[Tensor]) -> dict[str, Tensor]:
        (own,), pieces = held, {}
        for name in names:
            start = self.parameters[name].storage_offset() - self.rank * len(own)
            pieces[name] = own[max(start, 0) : max(start + self.parameters[name].numel(), 0)]
        return pieces

    def piece(self, name: str, whole: Tensor) -> Tensor:
        return whole.flatten()[slice(*self._cuts(name)[self.rank : self.rank + 2])]

    def _sizes(self, name: str, owner: int) -> tuple[list[int], list[int]]:
        """For each rank, its values in the whole that this rank has, and the values of this rank's piece in its."""
        sizes = [end - start for start, end in pairwise(self._cuts(name))]
        own = [sizes[self.rank] * (rank == owner) for rank in range(self.ranks)]
        return [size * (self.rank == owner) for size in sizes], own

    def gather(self, name: str, piece: Tensor, owner: int) -> Tensor:
        whole = piece.new_empty(self.parameters[name].shape if self.rank == owner else 0, device=self.device)
        dist.all_to_all_single(whole.view(-1), piece.to(self.device), *self._sizes(name, owner))
        return whole

    def scatter(self, name: str, whole: Tensor, owner: int) -> Tensor:
        sent, received = self._sizes(name, owner)
        piece = whole.new_empty(sum(received))
        dist.all_to_all_single(piece, whole.view(-1), received, sent)
        return piece


class ZeroBackend(Backend):
    @waiting("DeepSpeed to start on every rank")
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
            parameters, objective.head.inner(), self.hyper, ZeroPartition(parameters, self.device), self.dtype
        )
        masters = {f"weight/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
        self.model, _ = self.accelerator.prepare(InOneOrder(objective), self.optimizer)
        self.optimizer.restore(masters)

    @waiting("the other ranks")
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
