"""The fitted start of an EAGLE-3 head."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn.functional import rms_norm

from eagle_train.drafts.eagle3.spec import Eagle3Spec
from eagle_train.drafts.start import Regression, live_states, silenced, undoing
from eagle_train.records import Features


def fitted(weights: dict[str, Tensor], spec: Eagle3Spec, samples: Iterable[Features]) -> dict[str, Tensor]:
    """A new head made linear: its layers add nothing yet, and `fc` is a ridge regression on the final state.

    No prompt's states are read. Where no sample has final states, `fc` stays as it is.
    """
    weights, regression = silenced(weights), Regression(spec.aux_width, spec.hidden_size)
    for sample in samples:
        if sample.final is not None:
            regression.add(
                _fc_inputs(live_states(sample).to(regression.device).float(), spec), sample.final[1:]
            )
    if regression.empty:
        return weights
    solution = (regression.solve() * undoing(weights["norm.weight"]).to(regression.device)).T
    return weights | {"fc.weight": solution.bfloat16().cpu().contiguous()}


def _fc_inputs(aux: Tensor, spec: Eagle3Spec) -> Tensor:
    """As a new head's norms give them."""
    if spec.norm_before_fc:
        aux = rms_norm(aux, [spec.aux_width], eps=spec.rms_norm_eps)
    if spec.fc_norm:
        by_layer = aux.unflatten(1, (len(spec.aux_layers), -1))
        aux = rms_norm(by_layer, [spec.target_hidden_size], eps=spec.rms_norm_eps).flatten(1)
    return aux
