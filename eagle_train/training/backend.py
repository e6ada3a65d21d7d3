"""Take an optimizer step through accelerate, in one process. `zero.py` does the same under DeepSpeed."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from eagle_train.drafts.packing import PackedBatch
from eagle_train.recipe.model import ComputeSettings, Recipe
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import HeadOptimizer, Partition


class MicroBatch(NamedTuple):
    batch: PackedBatch
    scale: float
    """Makes the loss a mean over the whole step's tokens, on all ranks."""
    last: bool


def compute_dtype(compute: ComputeSettings, on_gpu: bool) -> torch.dtype:
    return (
        torch.bfloat16
        if compute.precision == "bfloat16" or (compute.precision == "auto" and on_gpu)
        else torch.float32
    )


def launched() -> bool:
    """Whether torchrun, accelerate or deepspeed started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def rank_count(recipe: Recipe) -> int:
    return (
        int(os.environ["WORLD_SIZE"])
        if launched()
        else recipe.compute.nproc or max(torch.cuda.device_count(), 1)
    )


def uses_deepspeed(recipe: Recipe) -> bool:
    compute = recipe.compute
    return (
        launched()
        or rank_count(recipe) > 1
        or bool(compute.zero_stage or compute.offload_optimizer or compute.deepspeed_config)
    )


class Backend:
    accelerator: Accelerator
    optimizer: HeadOptimizer
    rank, ranks = 0, 1

    def __init__(self, objective: Objective, compute: ComputeSettings) -> None:
        """The head arrives in float32, and keeps those values as its master weights."""
        self.objective, self.hyper = objective, objective.hyper
        self.dtype = compute_dtype(compute, torch.cuda.is_available())
        # `accelerate launch` passes its own precision and DeepSpeed settings this way. Ours come from the recipe.
        for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
            del os.environ[name]
        objective.teacher_rows = objective.teacher_rows.to(self.dtype)  # DeepSpeed casts no buffer.
        self._prepare(objective, compute)

    def _prepare(self, objective: Objective, compute: ComputeSettings) -> None:
        self.accelerator = Accelerator(cpu=not torch.cuda.is_available())
        objective.to(self.device)
        self._masters = {name: parameter.detach().clone() for name, parameter in objective.trained().items()}
        self.model = self.accelerator.prepare(objective.to(self.dtype))
        self.optimizer = HeadOptimizer(
            self._masters, objective.head.inner(), self.hyper, Partition(), self.dtype
        )

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    def sum(self, values: Tensor) -> Tensor:
        """Over all ranks."""
        return values

    def step(self, batches: Iterator[MicroBatch]) -> tuple[Tensor, Tensor, Tensor]:
        """Take one step's micro-batches. Returns this rank's loss and counts, and the gradient's norm."""
        losses, counts, last = [], [], False
        while not last:
            batch, scale, last = next(batches)
            loss, count = self._accumulate(batch, scale, last=last)
            del batch  # Or the loader would hold one more on the device.
            losses.append(loss * scale)
            counts.append(count * (scale > 0))
        return torch.stack(losses).sum(), torch.stack(counts).sum(0), self._update()

    def _accumulate(self, batch: PackedBatch, scale: float, *, last: bool) -> tuple[Tensor, Tensor]:
        """Add one micro-batch's scaled gradient to the step's. Returns its loss and counts."""
        loss, counts = self.model(batch)
        self.accelerator.backward(loss * scale)
        for name, parameter in self.objective.trained().items():
            master, gradient = self._masters[name], parameter.grad
            assert gradient is not None
            master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
            parameter.grad = None
        return loss.detach(), counts

    def _update(self) -> Tensor:
        norm = self.accelerator.clip_grad_norm_(list(self._masters.values()), self.hyper.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.objective.load(self._masters)
        return norm
