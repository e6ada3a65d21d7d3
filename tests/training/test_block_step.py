"""A block draft's step and its scoring, against the dense float64 oracle."""

from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.block import blocks, forward
from eagle_train.drafts.block import head as block_head
from eagle_train.drafts.packing import pack
from eagle_train.ops import loss, visibility
from eagle_train.ops.attention import tiled_attention
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import GroupedSpec, Hyperparameters
from eagle_train.training.objective import Objective
from tests.support.blocks import DFLASH, DSPARK, MIXED, random_block_head
from tests.support.dense_blocks import DenseBlocks, dense_block_loss
from tests.support.synthetic import LATENT, YARN, output_layer, random_tokens, sample

METHOD, DRAW = Hyperparameters(anchors=0.4, block_decay=0.7, state_loss=3.0), 5
SYSTEM, TURN = random_tokens(9, 0), random_tokens(22, 1)
SAMPLES = [
    (SYSTEM + TURN, 14),
    (SYSTEM + TURN + random_tokens(12, 2), 35),  # the next turn, on the same history
    (SYSTEM + TURN[:10] + random_tokens(30, 3), 14),  # another reply to the first prompt
    (SYSTEM + random_tokens(5, 4), 12),  # a reply of two tokens
    (random_tokens(7, 5), 1),
    ([8, 9, *[DSPARK.mask_token_id] * 4], 2),  # anchors that are the mask token
]
VARIANTS = {
    "dflash": (DFLASH, {}),
    "dspark": (DSPARK, {}),
    "dflash-from-the-anchor": (DFLASH, {"sample_from_anchor": True, "draft_vocab_size": 40}),
    "dspark-after-the-anchor": (DSPARK, {"sample_from_anchor": False, "confidence_head_with_markov": False}),
    "bias-and-yarn": (DFLASH, {"attention": GroupedSpec(1, 8, attention_bias=True), "rope": YARN}),
    "own-mask": (DFLASH, {"own_mask": True, "rope": RopeSpec(100.0, partial_rotary_factor=0.5)}),
    "mixed-layers": (DFLASH, MIXED | {"block_size": 16}),
    "causal": (DSPARK, {"causal_layers": (0, 1), "aux_layers": (2, 5)}),
    "one-layer": (DFLASH, {"num_hidden_layers": 1}),
    "one-draft": (DFLASH, {"block_size": 2}),
    "mla": (DSPARK, LATENT),
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these short samples cross tiles and chunks."""
    monkeypatch.setattr(visibility, "QUERY_TILE", 32)
    monkeypatch.setattr(visibility, "KEY_TILE", 24)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)


def case(name, tops=(None,) * 6):
    spec, changes = VARIANTS[name]
    head = random_block_head(spec, **changes)
    return head, [sample(*each, head.spec, top) for each, top in zip(SAMPLES, tops, strict=True)]


def objective_of(head, method=METHOD):
    return Objective(head, output_layer(head.spec)[head.draft_ids], method)


def fast(head, samples, method=METHOD):
    return objective_of(head, method)(replace(pack(samples), draw=DRAW))


def oracle(head, samples, method=METHOD):
    results = []
    for member in samples:
        rows = len(member.tokens) - member.prompt_length - 1
        rounds = zip(*blocks.drawn(member.key, rows, DRAW, head.spec, method), strict=True)
        rounds = [(int(anchor), int(k)) for anchor, k in rounds]
        results.append(
            dense_block_loss(head, output_layer(), member, rounds, method.block_decay, method.state_loss)
        )
    return tuple(map(sum, zip(*results, strict=True)))


def assert_same(head, got, want):
    """Each is a loss and its counts."""
    assert got[0].item() == pytest.approx(want[0].item(), rel=1e-10)
    torch.testing.assert_close(got[1], want[1])
    names, parameters = zip(*head.named_parameters(), strict=True)
    gradients = (torch.autograd.grad(each[0], parameters) for each in (got, want))
    for name, ours, theirs in zip(names, *gradients, strict=True):
        assert theirs.abs().max() > 1e-4, name
        torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-9, msg=name)


@pytest.mark.parametrize("name", VARIANTS)
def test_loss_and_every_gradient_equal_the_dense_reference(name):
    head, samples = case(name)
    assert_same(head, fast(head, samples), oracle(head, samples))


@pytest.mark.parametrize("tops", [[5] * 6, [None, 5, 1, None, 3, None]], ids=["top-only", "mixed"])
def test_top_logprobs_with_a_bucket_for_the_rest(tops):
    head, samples = case("dspark", tops)
    assert_same(head, fast(head, samples), oracle(head, samples))


def test_every_anchor_with_whole_blocks_and_no_state_loss_up_to_the_cap(monkeypatch):
    monkeypatch.setattr(blocks, "MOST_ANCHORS", 16)  # One reply has just as many live rows, and one has more.
    (head, samples), method = case("dspark"), Hyperparameters(anchors=1.0, block_decay=1.0)
    assert_same(head, fast(head, samples, method), oracle(head, samples, method))


@pytest.mark.parametrize("name", ["dspark", "mixed-layers", "mla"])
def test_packed_equals_unpacked(name):
    head, samples = case(name)
    assert len(pack(samples).tokens) < sum(len(member.tokens) - 2 for member in samples) - 50
    apart = tuple(map(sum, zip(*(fast(head, [member]) for member in samples), strict=True)))
    assert_same(head, fast(head, samples), apart)


@pytest.mark.parametrize(
    ("name", "beyond"),
    [("dspark", 0), ("dspark", 1), ("mixed-layers", 60), ("mla", 60), ("bias-and-yarn", 60)],
)
def test_a_context_on_each_side_of_the_chunk_that_is_recomputed(monkeypatch, name, beyond):
    head, samples = case(name)
    monkeypatch.setattr(forward, "CONTEXT_CHUNK", len(pack(samples).tokens) - beyond)
    assert_same(head, fast(head, samples), oracle(head, samples))


@pytest.mark.parametrize("beyond", [0, 1])
def test_slots_on_each_side_of_the_most_whose_layers_are_kept(monkeypatch, beyond):
    (head, samples), passes = case("dspark"), []
    slots = len(blocks.to_train(replace(pack(samples), draw=DRAW), head.spec, METHOD)[0].slots)
    monkeypatch.setattr(forward, "MOST_KEPT", (slots - beyond) * 2 * head.spec.intermediate_size)
    head.layers[0].register_forward_pre_hook(lambda *_: passes.append(1))
    assert_same(head, fast(head, samples), oracle(head, samples))
    assert len(passes) == 1 + beyond


def test_the_teacher_is_asked_once_for_a_row_and_the_last_mlp_sees_only_drafts(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1 << 20)
    (head, samples), asked, seen = case("dflash"), [], []
    objective = objective_of(head, Hyperparameters(anchors=1.0, block_decay=1.0))
    batch, targets = pack(samples), objective._targets
    monkeypatch.setattr(objective, "_targets", lambda *at: asked.extend(at[1].tolist()) or targets(*at))
    for layer in head.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    objective(batch)
    assert asked == list(range(len(batch.live)))
    assert seen == [len(asked) * head.spec.block_size, batch.has_label(head.spec.drafts).sum()]


def assert_drafts_equal_the_oracles(head, samples, ks):
    """Where a draft is wrong, the later ones do not matter. So the oracle is given the reply's own tokens."""
    batch, by_key = pack(samples), {member.key: member for member in samples}
    for k, found in zip(ks, head.greedy_drafts(batch, ks, tiled_attention), strict=True):
        assert found.shape == (k, len(batch.live))
        for key, drafts in zip(batch.keys, found.T.split(batch.lengths), strict=True):
            tokens, first = by_key[key].tokens, by_key[key].prompt_length
            dense = DenseBlocks(head, tokens, torch.cat(by_key[key].aux))
            for at, got in enumerate(drafts.tolist(), first):
                pairs = zip(dense.states(at, k), tokens[at:-1], strict=False)
                want = [int(head.draft_ids[dense.logits(*pair).argmax()]) for pair in pairs]
                assert got[: len(want)] == want, (k, at)


@torch.no_grad()
@pytest.mark.parametrize("name", ["dflash", "dspark", "dspark-after-the-anchor", "mixed-layers", "mla"])
def test_greedy_drafts_equal_the_dense_reference_at_each_k(name):
    head, samples = case(name)
    assert_drafts_equal_the_oracles(head, samples[:2] + samples[3:], [1, 3, 15])


@torch.no_grad()
@pytest.mark.parametrize("slots", [4 * 23, 4 * 23 - 1, 20])
def test_so_they_do_on_each_side_of_the_slots_that_are_scored_at_once(monkeypatch, slots):
    head, samples = case("dspark-after-the-anchor")
    assert len(pack(samples[:2]).live) == 23
    monkeypatch.setattr(block_head, "SCORED_SLOTS", slots)
    monkeypatch.setattr(forward, "CONTEXT_CHUNK", slots)
    assert_drafts_equal_the_oracles(head, samples[:2], [3])


@pytest.mark.parametrize("name", ["dspark", "mixed-layers", "mla"])
def test_bfloat16_stays_close_with_huge_states(name):
    head, samples = case(name)
    aux = torch.cat(samples[2].aux)
    aux[0, 3] = 26_000
    member, method = replace(samples[2], aux=(aux,)), replace(METHOD, anchors=1.0)
    want = oracle(head, [member], method)[0]
    gradients = torch.autograd.grad(want, list(head.inner().values()))
    batch = pack([replace(member, final=member.final.bfloat16(), log_norm=member.log_norm.float())])
    got = objective_of(head, method).bfloat16()(replace(batch, draw=DRAW))[0]
    assert got.dtype == torch.float32 and got.item() == pytest.approx(want.item(), rel=0.02)
    for ours, theirs in zip(torch.autograd.grad(got, list(head.inner().values())), gradients, strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
