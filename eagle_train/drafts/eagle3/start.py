"""The weights from which a new head starts."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from eagle_train.drafts.eagle3.head import Eagle3Head
from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.ops.devices import own_device
from eagle_train.records import Features
from eagle_train.target.tensors import TargetTensors

START_RIDGE = 1e-2
SILENT_AT_FIRST = "o_proj.weight", "down_proj.weight"


def new_weights(spec: Eagle3Spec, target: TargetTensors, draft_ids: Tensor, seed: int) -> dict[str, Tensor]:
    """The final norm and the output layer are the target's, so the head's task is to imitate its last state."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, like in Eagle3Head.on_meta(spec).state_dict().items():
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


def fitted(weights: dict[str, Tensor], spec: Eagle3Spec, samples: Iterable[Features]) -> dict[str, Tensor]:
    """A new head made linear: its layers add nothing yet, and `fc` is a ridge regression on the final state.

    No prompt's states are read. Where no sample has final states, `fc` stays as it is.
    """
    weights = weights | {
        name: torch.zeros_like(value) for name, value in weights.items() if name.endswith(SILENT_AT_FIRST)
    }
    device = own_device()
    gram = torch.zeros(spec.aux_width, spec.aux_width, device=device)
    cross = torch.zeros(spec.aux_width, spec.hidden_size, device=device)
    gain = weights["norm.weight"].float().to(device)
    for sample in samples:
        if sample.final is not None:
            aux = torch.cat(sample.aux_rows(sample.prompt_length - 1, len(sample.tokens) - 2))
            inputs = _fc_inputs(aux.to(device).float(), spec)
            gram.addmm_(inputs.T, inputs)
            cross.addmm_(inputs.T, sample.final[1:].to(device).float())
    if not gram.any():
        return weights
    # A few huge channels would raise the mean until the ridge flattened all the others.
    energy = gram.diagonal()
    energy += START_RIDGE * energy.mean().minimum(10 * energy[energy > 0].median())
    # The final norm multiplies by its gains. Dividing by one near zero would drown the other channels.
    undo = gain / gain.square().clamp(min=0.01 * gain.square().mean().item())
    solution = (torch.linalg.solve(gram, cross) * undo).T
    return weights | {"fc.weight": solution.bfloat16().cpu().contiguous()}


def _fc_inputs(aux: Tensor, spec: Eagle3Spec) -> Tensor:
    """As a new head's norms give them."""
    if spec.norm_before_fc:
        aux = rms_norm(aux, [spec.aux_width], eps=spec.rms_norm_eps)
    if spec.fc_norm:
        by_layer = aux.unflatten(1, (len(spec.aux_layers), -1))
        aux = rms_norm(by_layer, [spec.target_hidden_size], eps=spec.rms_norm_eps).flatten(1)
    return aux
