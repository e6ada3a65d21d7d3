from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.block.start import new_weights
from eagle_train.drafts.packing import pack
from eagle_train.ops.attention import tiled_attention
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import Features, GroupedSpec, Hyperparameters, LatentSpec
from tests.support.blocks import DFLASH, DSPARK

WIDTH, TOKENS = 64, 12
SIZES = {
    "hidden_size": WIDTH,
    "target_hidden_size": WIDTH,
    "vocab_size": TOKENS,
    "draft_vocab_size": TOKENS,
    "num_attention_heads": 2,
    "attention": GroupedSpec(2, 64),
    "rope": RopeSpec(rope_theta=1e5),
    "max_position_embeddings": 8192,
}
FITTED = Hyperparameters(fitted_start=True)


def target():
    generator = torch.Generator().manual_seed(0)
    embedding = 0.02 * torch.randn(TOKENS, WIDTH, generator=generator)
    return SimpleNamespace(
        embedding=embedding, norm=torch.ones(WIDTH), output_rows=lambda ids: torch.eye(TOKENS, WIDTH)[ids]
    )


def telling(length, seed, *, final=True, by_anchor=False):
    """Random tokens, of which each state tells the one after next. Or each token follows from the one before."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(TOKENS, (length,), generator=generator)
    if by_anchor:
        tokens = (tokens[0] + torch.arange(length)) % TOKENS
    states = 4 * torch.eye(TOKENS, WIDTH)[tokens[1:]] + 0.5
    aux = 0.1 * torch.randn(length - 1, 3 * WIDTH, generator=generator) + 1
    if not by_anchor:
        aux[:, WIDTH : 2 * WIDTH] += states.roll(-1, 0)
    aux[:, 2 * WIDTH :] *= 50
    top = tokens[1:, None], torch.zeros(length - 1, 1)
    return Features(str(seed), tokens, 1, (aux,), *top, *((states, torch.zeros(length - 1)) if final else ()))


def first_drafts_right(spec, hyper=FITTED, tensors=None, **how):
    tensors, ids = tensors or target(), torch.arange(TOKENS)
    weights = new_weights(spec, tensors, ids, hyper, (telling(400, seed, **how) for seed in range(6)))
    assert all(value.isfinite().all() for value in weights.values())
    head = BlockHead.around(spec, {name: x.float() for name, x in weights.items()}, tensors.embedding, ids)
    batch = pack([telling(3000, 9, **how)])
    with torch.no_grad():
        return (head.greedy_drafts(batch, [3], tiled_attention)[0][0] == batch.labels).float().mean()


@pytest.mark.parametrize("spec", [DFLASH, DSPARK], ids=lambda spec: spec.kind)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attention": GroupedSpec(1, 32)},
        {"rope": RopeSpec(1e4, "yarn", factor=4.0, original_max_position_embeddings=2048)},
    ],
    ids=["wide-values", "narrow-values", "yarn"],
)
def test_the_newest_state_is_read_before_any_step(spec, changes):
    spec = replace(spec, **SIZES | changes)
    assert first_drafts_right(spec) > 0.95
    assert first_drafts_right(spec, Hyperparameters()) < 0.2


@pytest.mark.parametrize("attention", [GroupedSpec(2, 64), LatentSpec(16, 16, 8, 8, 8)], ids=["llama", "mla"])
@pytest.mark.parametrize("rank", [TOKENS, 2 * WIDTH])
def test_the_markov_head_starts_with_what_the_last_token_says(attention, rank):
    spec = replace(DSPARK, **SIZES | {"attention": attention, "markov_rank": rank})
    assert first_drafts_right(spec, by_anchor=True) > 0.95


def test_the_markov_head_has_half_of_it_only_where_the_attention_has_the_other_half():
    sizes = []
    for heads in (1, 2):
        spec = replace(DSPARK, **SIZES | {"attention": GroupedSpec(heads, 64)})
        weights = new_weights(spec, target(), torch.arange(TOKENS), FITTED, [telling(400, 0, by_anchor=True)])
        sizes.append(weights["markov_head.markov_w1.weight"].float().norm().item())
    assert sizes[0] == pytest.approx(2 * sizes[1], rel=0.01)


def test_a_dflash_starts_with_what_the_anchor_says():
    assert first_drafts_right(replace(DFLASH, **SIZES), by_anchor=True) > 0.95


def test_without_final_states_nothing_is_known_at_first():
    assert first_drafts_right(replace(DSPARK, **SIZES), final=False) < 0.2


@pytest.mark.parametrize("spec", [DFLASH, DSPARK], ids=lambda spec: spec.kind)
def test_an_embedding_that_is_the_output_layer_does_not_make_the_anchor_its_own_draft(spec):
    tied = target()
    tied.embedding = 8 * tied.output_rows(torch.arange(TOKENS)) + tied.embedding
    assert first_drafts_right(replace(spec, **SIZES), tensors=tied) > 0.95
