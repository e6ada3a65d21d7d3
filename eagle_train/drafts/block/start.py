"""The weights from which a new block draft starts.

The fitted start is a linear predictor of the next token. The context is a regression on the target's next final state,
the first layer's attention fetches the newest row of it, and what the token before says is added by other heads of
that attention and by any Markov head.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from eagle_train.drafts.block.fetching import anchor_heads, fetching_newest_row
from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.start import Regression, live_states, random_weights, silenced, undoing
from eagle_train.records import Features, Hyperparameters
from eagle_train.target.tensors import TargetTensors

MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
MARKOV_BALANCE = 3.0
"""Its output rows are this many times the target's, and its input rows as much smaller, so that one rate suits both."""
ANCHOR_SHARE = 0.3
"""Where there is no regression, the size of a fetched anchor beside the newest row."""
STEADIER = 8.0
"""A norm follows `fc`, so its size only sets how far a step moves it. It has so many times a random matrix's size: all
slots start with the same prediction, and the first steps of the later ones would undo the fit."""
KEPT_ROWS = 4
"""One row in so many is kept, to measure what the regression gives."""
TOKENS_AT_ONCE = 8192


def _normed(x: Tensor, spec: BlockSpec) -> Tensor:
    return rms_norm(x.float(), [spec.hidden_size], eps=spec.rms_norm_eps)


def _markov(
    weights: dict[str, Tensor], spec: BlockSpec, target: TargetTensors, embeds: Tensor, to_state: Tensor
) -> None:
    """As near as its rank allows, the logits of the state that `to_state` makes of a token's embedding."""
    states, rank = embeds @ to_state, min(spec.markov_rank, spec.hidden_size)
    basis = torch.linalg.eigh(states.T @ states).eigenvectors[:, -rank:]
    for name, rows, matrix in (
        (
            MARKOV_IN,
            (_normed(x, spec) for x in target.embedding.split(TOKENS_AT_ONCE)),
            to_state @ basis / MARKOV_BALANCE,
        ),
        (MARKOV_OUT, weights["lm_head.weight"].split(TOKENS_AT_ONCE), basis * MARKOV_BALANCE),
    ):
        weights[name][:, :rank] = torch.cat([(x.to(matrix) @ matrix).cpu() for x in rows])


def _fitted(
    weights: dict[str, Tensor], spec: BlockSpec, target: TargetTensors, samples: Iterable[Features]
) -> dict[str, Tensor]:
    """Where no sample has final states, `fc` and the Markov head stay as they are."""
    groups = len(spec.aux_layers) + 1
    regression, kept = Regression(groups * spec.hidden_size, spec.hidden_size), []
    for sample in samples:
        anchors = _normed(target.embedding[sample.tokens[sample.prompt_length : -1]], spec)
        rows = torch.cat([live_states(sample).float(), anchors], 1)
        kept.append(rows[::KEPT_ROWS].bfloat16())
        if sample.final is not None:
            regression.add(rows, sample.final[1:])
    weights = silenced(weights)
    aux, anchors = torch.cat(kept).to(regression.device).float().tensor_split([spec.aux_width], 1)
    context = aux @ weights["fc.weight"].to(aux).T
    to_state = ANCHOR_SHARE * torch.eye(spec.hidden_size)
    if not regression.empty:
        of_aux, of_anchor = regression.solve(groups).tensor_split([spec.aux_width])
        if spec.markov_rank and anchor_heads(spec):
            of_anchor = of_anchor / 2  # The Markov head and the attention each add it.
        undo = undoing(weights["norm.weight"]).to(aux)
        fc = of_aux * undo
        size, context = context.norm() * STEADIER, aux @ fc
        weights["fc.weight"] = (fc * size / context.norm()).T.bfloat16().cpu().contiguous()
        to_state = of_anchor * undo / context.square().mean().sqrt()
        if spec.markov_rank:
            _markov(weights, spec, target, anchors, of_anchor)
    if spec.latent:
        return weights
    mask = _normed(target.embedding[[spec.mask_token_id]], spec).to(aux)
    return fetching_newest_row(weights, spec, _normed(context, spec), anchors, mask, to_state)


def new_weights(
    spec: BlockSpec,
    target: TargetTensors,
    draft_ids: Tensor,
    hyper: Hyperparameters,
    samples: Iterable[Features],
) -> dict[str, Tensor]:
    weights = random_weights(BlockHead.on_meta(spec), target, draft_ids, hyper.seed)
    if spec.markov_rank:
        weights[MARKOV_IN] = torch.zeros_like(weights[MARKOV_IN])
    return _fitted(weights, spec, target, samples) if hyper.fitted_start else weights
