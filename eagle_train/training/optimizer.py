"""Muon and AdamW in one optimizer, which works on whole parameters and on ZeRO's slices of them alike."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from eagle_train.ops.linear import linear
from eagle_train.records import Hyperparameters

BETAS = 0.9, 0.95
EPSILON = 1e-8
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
UPDATE_RMS = 0.2
"""Muon's step is scaled to about AdamW's, so that one rate serves both."""

Group = dict[str, Any]


def orthogonalised(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Push the singular values toward 1, in five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (x / x.norm().clamp(min=1e-7)).to(dtype)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = linear(x, x)
        x = linear(linear(gram, gram).mul_(c).add_(gram, alpha=b), x.T).add_(x, alpha=a)
    return (x.T if tall else x).to(matrix.dtype)


class Partition:
    """How a rank's piece of a parameter relates to the whole. Here it is the whole."""

    def whole(self, piece: Tensor, group: Group) -> Tensor:
        return piece

    def piece(self, whole: Tensor, group: Group) -> Tensor:
        return whole


class HeadOptimizer(torch.optim.Optimizer):
    """Each parameter has a group of its own. Under ZeRO that makes a rank's piece one slice of one matrix."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        inner: Container[str],
        hyper: Hyperparameters,
        partition: Partition,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Muon takes only `inner` matrices. `dtype` is for the orthogonalisation. Weights and moments are float32."""
        groups = [
            {
                "params": [parameter],
                "name": name,
                "shape": tuple(parameter.shape),
                "orthogonal": hyper.optimizer == "muon" and parameter.dim() == 2 and name in inner,
                "weight_decay": hyper.weight_decay if parameter.dim() == 2 else 0.0,
            }
            for name, parameter in parameters.items()
        ]
        super().__init__(groups, {"lr": 0.0, "count": 1})
        self.momentum, self.partition, self.dtype = hyper.momentum, partition, dtype

    def schedule(self, rate: float, count: int) -> None:
        """Set the coming step's rate, and its number from 1."""
        for group in self.param_groups:
            group |= {"lr": rate, "count": count}

    def _moment(self, group: Group, name: str) -> Tensor:
        (master,) = group["params"]
        if name not in self.state[master]:
            self.state[master][name] = torch.zeros_like(master)
        return self.state[master][name]

    def _muon(self, gradient: Tensor, group: Group) -> Tensor:
        mean = self._moment(group, "momentum").lerp_(gradient, 1 - self.momentum)
        update = orthogonalised(self.partition.whole(gradient.lerp(mean, self.momentum), group), self.dtype)
        return self.partition.piece(update, group) * (UPDATE_RMS * max(group["shape"]) ** 0.5)

    def _adam(self, gradient: Tensor, group: Group) -> Tensor:
        mean = self._moment(group, "momentum").lerp_(gradient, 1 - BETAS[0])
        square = self._moment(group, "variance").lerp_(gradient.square(), 1 - BETAS[1])
        first, second = (1 - beta ** group["count"] for beta in BETAS)
        return mean / first / (square / second).sqrt_().add_(EPSILON)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (master,) = group["params"]
            update = (self._muon if group["orthogonal"] else self._adam)(master.grad, group)
            master.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _pieces(self, group: Group) -> dict[str, Tensor]:
        moments = ["momentum"] if group["orthogonal"] else ["momentum", "variance"]
        pieces = {
            "weight": group["params"][0].detach(),
            **{name: self._moment(group, name) for name in moments},
        }
        return {f"{kind}/{group['name']}": piece for kind, piece in pieces.items()}

    def export(self, *, keep: bool) -> dict[str, Tensor]:
        """Master weights and moments, whole and by name. Every rank calls this; those that `keep` get them."""
        wholes = (
            (name, self.partition.whole(piece, group))
            for group in self.param_groups
            for name, piece in self._pieces(group).items()
        )
        return {name: whole.cpu().contiguous() for name, whole in wholes if keep}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for group in self.param_groups:
            for name, piece in self._pieces(group).items():
                if name in tensors:
                    piece.copy_(self.partition.piece(tensors[name], group))
