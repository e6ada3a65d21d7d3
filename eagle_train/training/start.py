"""The weights from which training starts: new ones, or an old head's with more output rows."""

import torch
from torch import Tensor

from eagle_train.head.network import outline
from eagle_train.head.spec import HeadSpec
from eagle_train.target.tensors import TargetTensors

RIDGE = 1e-3


def new_weights(spec: HeadSpec, target: TargetTensors, draft_ids: Tensor, seed: int) -> dict[str, Tensor]:
    """The final norm and the output layer are the target's, so the head's task is to imitate its last state."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, like in outline(spec).state_dict().items():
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


def grown_output_layer(
    old: Tensor, old_ids: Tensor, ids: Tensor, target: TargetTensors, confidence: float
) -> Tensor:
    """Output rows for the ascending `ids`. Old tokens keep theirs.

    A head's states have their own scale and basis, so the target's rows cannot be copied in. The affine map
    that best turns the target's rows into the head's is fitted on the old tokens, and applied to the new.
    At `confidence` 0, a new token gets the old tokens' mean logit and is never drafted.
    """
    known, ours = target.output_rows(old_ids), old.float()
    centre = known.mean(0)
    known = known - centre
    gram = (known.T @ known).double()
    gram += RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    basis = torch.linalg.solve(gram, (known.T @ (ours - ours.mean(0))).double()).float()
    rows = (ours.mean(0) + confidence * (target.output_rows(ids) - centre) @ basis).to(old.dtype)
    rows[torch.searchsorted(ids, old_ids)] = old
    return rows
