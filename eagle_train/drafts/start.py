"""What the first weights of all kinds share: random ones, and the regression from which a fitted start is made."""

import torch
from torch import Tensor

from eagle_train.drafts.base import Head
from eagle_train.ops.devices import own_device
from eagle_train.records import Features
from eagle_train.target.tensors import TargetTensors

RIDGE = 1e-2


def random_weights(head: Head, target: TargetTensors, draft_ids: Tensor, seed: int) -> dict[str, Tensor]:
    """The final norm and the output layer are the target's, so the head's task is to imitate its last state."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, like in head.state_dict().items():
        if name == "lm_head.weight":
            value = target.output_rows(draft_ids)
        elif name == "norm.weight":
            value = target.norm
        elif like.dim() == 1:
            value = torch.full(like.shape, float(name.endswith("weight")))
        else:
            bound = like.shape[1] ** -0.5
            value = torch.empty(like.shape).uniform_(-bound, bound, generator=generator)
        weights[name] = value.bfloat16()
    return weights


def silenced(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With layers that add nothing yet."""
    last = "o_proj.weight", "down_proj.weight"
    return weights | {name: torch.zeros_like(value) for name, value in weights.items() if name.endswith(last)}


def live_states(sample: Features) -> Tensor:
    """The aux states from which the rows of `sample.final[1:]` are drafted. No prompt's states are read."""
    return torch.cat(sample.aux_rows(sample.prompt_length - 1, len(sample.tokens) - 2))


def undoing(gain: Tensor) -> Tensor:
    """The inverse of a norm's gains, but for those near zero: dividing by one would drown the other channels."""
    gain = gain.float()
    return gain / gain.square().clamp(min=0.01 * gain.square().mean().item())


class Regression:
    """Ridge regression, on rows that come a few at a time."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.device = own_device()
        self.gram = torch.zeros(inputs, inputs, device=self.device)
        self.cross = torch.zeros(inputs, outputs, device=self.device)

    @property
    def empty(self) -> bool:
        return not self.gram.any()

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        inputs = inputs.to(self.device).float()
        self.gram.addmm_(inputs.T, inputs)
        self.cross.addmm_(inputs.T, outputs.to(self.device).float())

    def solve(self, groups: int = 1) -> Tensor:
        """[inputs, outputs]. Call it once: it adds the ridge in place, to suit each group of inputs' own size."""
        for energy in self.gram.diagonal().chunk(groups):
            # A few huge channels would raise the mean until the ridge flattened all the others.
            energy += RIDGE * energy.mean().minimum(10 * energy[energy > 0].median()) if energy.any() else 1
        return torch.linalg.solve(self.gram, self.cross)
