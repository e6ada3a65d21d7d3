from dataclasses import replace

import pytest
import torch

from eagle_train.training.packing import pack
from eagle_train.training.start import fitted
from tests.support.dense import dense_states
from tests.support.synthetic import random_head, random_tokens, sample


def new_head(**changes):
    head = random_head(**changes)
    weights = {
        name: value if value.dim() == 2 else torch.ones_like(value)
        for name, value in head.state_dict().items()
    }
    return head, weights | {"norm.weight": torch.linspace(0.5, 2, 16).double()}


@pytest.mark.parametrize("changes", [{}, {"fc_norm": True}, {"norm_before_fc": True}], ids=str)
def test_a_target_that_is_linear_is_matched_before_any_step(changes):
    head, weights = new_head(**changes)
    mixing = torch.randn(48, 16).double()

    def linear_sample(seed):
        """The state that gives reply token i + 1 follows from the aux states of the position before."""
        member = sample(random_tokens(300, seed), 2)
        aux = torch.cat(member.aux).sign()
        return replace(member, aux=(aux,), final=aux[:-1] @ mixing)

    without_final = sample(random_tokens(300, 9), 2, top=3)
    result = fitted(weights, head.spec, [pack([linear_sample(0), without_final]), pack([linear_sample(1)])])
    unseen, result = linear_sample(2), {name: value.double() for name, value in result.items()}
    states = dense_states(head.spec, result, head.embedding, unseen.tokens, unseen.aux[0], 1)[0]
    assert torch.cosine_similarity(states[:-1], unseen.final).min() > 0.999


def test_without_final_states_fc_stays_as_it_is():
    head, weights = new_head()
    result = fitted(weights, head.spec, [pack([sample(random_tokens(30, 0), 2, top=3)])])
    assert (
        result["fc.weight"].equal(weights["fc.weight"]) and not result["layers.0.mlp.down_proj.weight"].any()
    )
