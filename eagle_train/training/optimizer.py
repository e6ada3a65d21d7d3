"""Muon and AdamW in one optimizer, which works on whole parameters and on ZeRO's slices of them alike."""

from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from eagle_train.ops.linear import linear
from eagle_train.records import Hyperparameters

BETAS = 0.9, 0.95
EPSILON = 1e-8
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
UPDATE_RMS = 0.2
"""Muon's step is scaled to about AdamW's, so that one rate serves both."""

Shape = tuple[int, ...]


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


def orthogonalising_flops(shape: Shape) -> int:
    short, long = sorted(shape)
    return 5 * (4 * short**2 * long + 2 * short**3)


def muon_shapes(
    parameters: Mapping[str, Tensor], inner: Container[str], hyper: Hyperparameters
) -> dict[str, Shape]:
    """Muon takes only `inner` matrices."""
    return {
        name: tuple(parameter.shape)
        for name, parameter in parameters.items()
        if hyper.optimizer == "muon" and parameter.dim() == 2 and name in inner
    }


def owners_of(shapes: Mapping[str, Shape], ranks: int) -> dict[str, int]:
    """The rank that orthogonalises each matrix. The dearest go first, each to the rank that has least so far."""
    loads, owners = [0] * ranks, {}
    for name in sorted(shapes, key=lambda name: -orthogonalising_flops(shapes[name])):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += orthogonalising_flops(shapes[name])
    return owners


class Partition:
    """How a rank's piece of a parameter relates to the whole. Here it is the whole."""

    rank, ranks = 0, 1

    def split(self, names: Sequence[str], held: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each parameter's piece, as a view of the tensors that the optimizer holds, or of their gradients."""
        return dict(zip(names, held, strict=True))

    def piece(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def gather(self, name: str, piece: Tensor, owner: int) -> Tensor:
        """Every rank calls this. The owner gets the whole, and the others an empty tensor."""
        return piece

    def scatter(self, name: str, whole: Tensor, owner: int) -> Tensor:
        """Undo `gather`."""
        return whole


class HeadOptimizer(torch.optim.Optimizer):
    """All parameters are in one group. ZeRO steps group by group, which would make the owners take turns."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        inner: Container[str],
        hyper: Hyperparameters,
        partition: Partition,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is for the orthogonalisation. Weights and moments are float32."""
        super().__init__(list(parameters.values()), {"lr": 0.0})
        self.momentum, self.partition, self.dtype = hyper.momentum, partition, dtype
        self._decay = {name: hyper.weight_decay * (each.dim() == 2) for name, each in parameters.items()}
        self._owners = owners_of(muon_shapes(parameters, inner, hyper), partition.ranks)
        self._moments: dict[str, Tensor] = {}
        self._count = 1

    def schedule(self, rate: float, count: int) -> None:
        """Set the coming step's rate, and its number from 1."""
        self.param_groups[0]["lr"], self._count = rate, count

    def _split(self, held: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.partition.split(list(self._decay), [each.detach() for each in held])

    def _moment(self, kind: str, name: str, like: Tensor) -> Tensor:
        if (key := f"{kind}/{name}") not in self._moments:
            self._moments[key] = torch.zeros_like(like)
        return self._moments[key]

    def _orthogonalised(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's matrices. All are gathered before any is worked on, so that the owners work at once."""
        wholes = {}
        for name, owner in self._owners.items():
            mean = self._moment("momentum", name, gradients[name]).lerp_(gradients[name], 1 - self.momentum)
            wholes[name] = self.partition.gather(name, gradients[name].lerp_(mean, self.momentum), owner)
        for name, whole in wholes.items():
            if self._owners[name] == self.partition.rank:
                whole.copy_(orthogonalised(whole, self.dtype)).mul_(UPDATE_RMS * max(whole.shape) ** 0.5)
        return wholes

    def _adam(self, name: str, gradient: Tensor) -> Tensor:
        mean = self._moment("momentum", name, gradient).lerp_(gradient, 1 - BETAS[0])
        square = self._moment("variance", name, gradient).lerp_(gradient.square(), 1 - BETAS[1])
        first, second = (1 - beta**self._count for beta in BETAS)
        return mean / first / (square / second).sqrt_().add_(EPSILON)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """It overwrites the gradients."""
        held, rate = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        gradients = self._split([each.grad for each in held])
        wholes = self._orthogonalised(gradients)
        for name, master in self._split(held).items():
            if name in wholes:
                update = self.partition.scatter(name, wholes.pop(name), self._owners[name]).to(master.device)
            else:
                update = self._adam(name, gradients[name])
            master.mul_(1 - rate * self._decay[name]).sub_(update, alpha=rate)

    def _pieces(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, master in self._split(self.param_groups[0]["params"]).items():
            yield "weight", name, master
            for kind in ("momentum",) if name in self._owners else ("momentum", "variance"):
                yield kind, name, self._moment(kind, name, master)

    def export(self) -> dict[str, Tensor]:
        """Master weights and moments, whole and by name. Every rank calls this, and rank 0 gets them."""
        return {
            f"{kind}/{name}": self.partition.gather(name, piece, 0).cpu().contiguous()
            for kind, name, piece in self._pieces()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for kind, name, piece in self._pieces():
            if f"{kind}/{name}" in tensors:
                piece.copy_(self.partition.piece(name, tensors[f"{kind}/{name}"]))
