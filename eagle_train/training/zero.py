"""The optimizer step under DeepSpeed's ZeRO 1 and 2.

DeepSpeed clips the gradient and hands each rank a flat slice of every parameter. Our own optimizer then runs
on it, gathering whole matrices for Muon, so the update is that of one process.
"""

import math

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor
from torch.nn.functional import pad

from eagle_train.recipe.model import ComputeSettings
from eagle_train.training.engine import Engine
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import Group, HeadOptimizer, Partition
from eagle_train.training.zero_config import zero_config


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


class ZeroEngine(Engine):
    def _prepare(self, objective: Objective, compute: ComputeSettings) -> None:
        bfloat16 = self.dtype == torch.bfloat16
        plugin = DeepSpeedPlugin(
            hf_ds_config=zero_config(self.method.max_grad_norm, compute, bfloat16=bfloat16)
        )
        self.accelerator = Accelerator(deepspeed_plugin=plugin)
        # On a CPU, accelerate takes every rank for the only one.
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        parameters = objective.trained()
        self.optimizer = HeadOptimizer(parameters, self.method, ZeroPartition(self.device), self.dtype)
        masters = {f"weight/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
        self.model, _ = self.accelerator.prepare(objective, self.optimizer)
        self.optimizer.restore(masters)

    def sum(self, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True)
        dist.all_reduce(values)
        return values

    def _backward(self, loss: Tensor, *, last: bool) -> None:
        """DeepSpeed averages over ranks, and takes the step itself after the last micro-batch."""
        self.accelerator.sync_gradients = last
        self.accelerator.backward(loss * self.ranks)

    def _update(self) -> Tensor:
        return torch.as_tensor(self.model.get_global_grad_norm())
