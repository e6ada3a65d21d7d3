"""The fast step against the dense float64 oracle."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from eagle_train.drafts.eagle3.spec import NORM_OPTIONS
from eagle_train.drafts.packing import pack
from eagle_train.drafts.steps import network
from eagle_train.ops import loss, visibility
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import GroupedSpec, Hyperparameters, LatentSpec
from eagle_train.training.objective import Objective
from tests.support.dense import dense_loss
from tests.support.synthetic import LATENT, YARN, output_layer, random_head, random_tokens, sample

STEPS, DECAY = 4, 0.8
METHOD = Hyperparameters(unroll=STEPS, step_decay=DECAY)
SYSTEM, TURN = random_tokens(9, 0), random_tokens(22, 1)
SAMPLES = [
    (SYSTEM + TURN, 14),
    (SYSTEM + TURN + random_tokens(12, 2), 35),  # the next turn, on the same history
    (SYSTEM + TURN[:10] + random_tokens(60, 3), 14),  # another reply to the first prompt
    (SYSTEM + random_tokens(5, 4), 12),  # a reply that is shorter than the unroll
    (random_tokens(7, 5), 1),
    (random_tokens(7, 5), 3),
]
VARIANTS = {
    **{
        "-".join(o for o, on in zip(NORM_OPTIONS, flags, strict=True) if on) or "no-norms": dict(
            zip(NORM_OPTIONS, flags, strict=True)
        )
        for flags in product((False, True), repeat=4)
    },
    "full-vocabulary": {"draft_vocab_size": 40},
    "yarn": {"rope": YARN},
    "partial-rotary": {"rope": RopeSpec(100.0, partial_rotary_factor=0.5)},
    "bias": {"attention": GroupedSpec(1, 8, attention_bias=True)},
    "two-aux-layers": {"aux_layers": (2, 5), "fc_norm": True},
    "window": {"sliding_window": 6},
    "three-layers": {"num_hidden_layers": 3, "norm_before_residual": True},
    "two-layers-window": {"num_hidden_layers": 2, "sliding_window": 6},
    "mla": LATENT,
    "mla-direct-queries": {
        "attention": LatentSpec(None, 10, 6, 4, 5),
        "num_hidden_layers": 2,
        "norm_output": True,
    },
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these short samples cross tiles and chunks."""
    monkeypatch.setattr(visibility, "QUERY_TILE", 32)
    monkeypatch.setattr(visibility, "KEY_TILE", 24)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)


def fast_loss(head, samples, method=METHOD):
    objective = Objective(head, output_layer(head.spec)[head.draft_ids], method)
    return objective(pack(samples))[0]


def assert_same(head, got, want):
    assert got.item() == pytest.approx(want.item(), rel=1e-10)
    names, parameters = zip(*head.named_parameters(), strict=True)
    for name, ours, theirs in zip(
        names, torch.autograd.grad(got, parameters), torch.autograd.grad(want, parameters), strict=True
    ):
        assert theirs.abs().max() > 1e-4, name
        torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-9, msg=name)


def oracle(head, samples, state_loss=0):
    layer = output_layer(head.spec)
    return sum(dense_loss(head, layer, member, STEPS, DECAY, state_loss) for member in samples)


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_loss_and_every_gradient_equal_the_dense_reference(changes):
    head = random_head(**changes)
    samples = [sample(tokens, prompt, head.spec) for tokens, prompt in SAMPLES]
    assert_same(head, fast_loss(head, samples), oracle(head, samples))


@pytest.mark.parametrize("tops", [[5] * 6, [None, 5, 1, None, 3, None]], ids=["top-only", "mixed"])
def test_top_logprobs_with_a_bucket_for_the_rest(tops):
    head = random_head()
    samples = [sample(tokens, prompt, top=top) for (tokens, prompt), top in zip(SAMPLES, tops, strict=True)]
    assert_same(head, fast_loss(head, samples), oracle(head, samples))


def test_the_state_loss_counts_on_the_rows_that_have_a_final_state():
    head, tops = random_head(fc_norm=True, norm_output=True), [None, 5, None, None, 3, None]
    samples = [sample(tokens, prompt, top=top) for (tokens, prompt), top in zip(SAMPLES, tops, strict=True)]
    assert_same(head, fast_loss(head, samples, replace(METHOD, state_loss=3.0)), oracle(head, samples, 3.0))


@pytest.mark.parametrize(
    "changes", [{}, LATENT, {"num_hidden_layers": 2}], ids=["llama", "mla", "two-layers"]
)
def test_packed_equals_unpacked(changes):
    head = random_head(**changes)
    samples = [sample(tokens, prompt) for tokens, prompt in SAMPLES]
    assert_same(head, fast_loss(head, samples), sum(fast_loss(head, [member]) for member in samples))


def test_a_long_context_in_recomputed_chunks(monkeypatch):
    monkeypatch.setattr(network, "CONTEXT_CHUNK", 10)
    head = random_head(fc_norm=True)
    samples = [sample(tokens, prompt) for tokens, prompt in SAMPLES]
    assert_same(head, fast_loss(head, samples), oracle(head, samples))


def test_six_tokens_by_hand():
    batch = pack([sample([10, 11, 12, 13, 14, 15], 3)])
    assert batch.tokens.tolist() == [11, 12, 13, 14]
    assert batch.positions[batch.live].tolist() == [2, 3]
    assert batch.labels.tolist() == [14, 15]


def test_a_row_is_shared_only_if_its_next_token_is():
    batch = pack([sample([1, 2, 3, 4, 5, 6], 3), sample([1, 2, 3, 7, 8, 9], 3)])
    assert batch.tokens.tolist() == [2, 3, 4, 5, 7, 8]
    assert batch.ends.tolist() == [6, 6, 4, 4, 6, 6]


def test_bfloat16_stays_close_with_huge_states():
    head = random_head(fc_norm=True, norm_output=True)
    member = sample(*SAMPLES[2])
    aux = torch.cat(member.aux)
    aux[0, 3] = 26_000
    member = replace(member, aux=(aux,))
    want = fast_loss(head, [member])
    rounded = replace(member, log_norm=member.log_norm.float())
    objective = Objective(head, output_layer()[head.draft_ids], METHOD).bfloat16()
    got = objective(pack([rounded]))[0]
    assert got.dtype == torch.float32
    assert got.item() == pytest.approx(want.item(), rel=0.02)


def test_the_teachers_probabilities_are_not_rounded_in_bfloat16():
    """A logit near 40 that is rounded to bfloat16 moves its probability by up to 13%."""
    head, member = random_head(), sample(*SAMPLES[2])
    rows = (8 * output_layer()).bfloat16()
    logits = member.final @ rows.double().T
    batch = pack([replace(member, final=member.final.bfloat16(), log_norm=logits.logsumexp(-1).float())])
    got = Objective(head, rows[head.draft_ids], METHOD).bfloat16()._targets(batch, slice(None)).probabilities
    torch.testing.assert_close(got.double(), logits.softmax(-1)[1:, head.draft_ids], rtol=0, atol=1e-4)
