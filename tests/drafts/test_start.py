from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.eagle3.start import fitted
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
@pytest.mark.parametrize("outlier, cosine", [(1, 0.999), (300, 0.99)])
def test_a_target_that_is_linear_is_matched_before_any_step(changes, outlier, cosine):
    head, weights = new_head(**changes)
    mixing, scales = torch.randn(48, 16).double(), torch.tensor([outlier, *[1] * 15] * 3)

    def linear_sample(seed):
        """The state that gives reply token i + 1 follows from the aux states of the position before."""
        member = sample(random_tokens(300, seed), 2)
        aux = torch.cat(member.aux).sign()
        return replace(member, aux=(aux * scales,), final=aux[:-1] @ mixing)

    without_final = sample(random_tokens(300, 9), 2, top=3)
    result = fitted(weights, head.spec, [linear_sample(0), without_final, linear_sample(1)])
    unseen, result = linear_sample(2), {name: value.double() for name, value in result.items()}
    states = dense_states(head.spec, result, head.embedding, unseen.tokens, unseen.aux[0], 1)[0]
    assert torch.cosine_similarity(states[:-1], unseen.final).min() > cosine


def test_without_final_states_fc_stays_as_it_is():
    head, weights = new_head()
    result = fitted(weights, head.spec, [sample(random_tokens(30, 0), 2, top=3)])
    assert (
        result["fc.weight"].equal(weights["fc.weight"]) and not result["layers.0.mlp.down_proj.weight"].any()
    )
