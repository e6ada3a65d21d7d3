from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from eagle_train.drafts.block import forward
from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.kinds import kind_of, meta_head
from eagle_train.drafts.packing import pack
from eagle_train.drafts.steps import network
from eagle_train.ops.attention import tiled_attention
from eagle_train.records import Features, GroupedSpec, Hyperparameters, LatentSpec
from eagle_train.target.spec import read_target
from eagle_train.training.costs import Costs
from eagle_train.training.objective import Objective
from eagle_train.training.sharing import CONTEXT_ROW_COST, share
from tests.support.blocks import DFLASH, DSPARK
from tests.support.lengths import KIMI, chats, examples_of, sessions
from tests.support.synthetic import SPEC, random_head

COSTS = Costs(meta_head(KIMI), Hyperparameters(unroll=4))
sizes = st.lists(
    st.tuples(st.integers(0, 5), st.integers(1, 3000), st.integers(1, 300)), min_size=1, max_size=30
)


def size_of(rows):
    """The longest history is free."""
    longest = {row[0]: max(other[1] for other in rows if other[0] == row[0]) for row in rows}.values()
    return sum(row[2] for row in rows) + CONTEXT_ROW_COST * (sum(longest) - max(longest))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(sizes, st.integers(1, 9), st.integers(50, 600))
def test_every_sample_goes_to_one_rank_and_all_ranks_take_equally_many_batches(rows, ranks, limit):
    shares = share(examples_of(rows), ranks, limit, COSTS)
    assert sorted(at for own in shares for batch in own for at in batch) == list(range(len(rows)))
    assert len(shares) == ranks and len({len(own) for own in shares}) == 1
    for batch in (batch for own in shares for batch in own if len(batch) > 1):
        assert size_of([rows[at] for at in batch]) <= limit + 1e-6


def test_ranks_are_balanced_by_cost_not_by_count():
    step = examples_of([(0, 30_000, 100), *((at, 1, 100) for at in range(1, 11))])
    assert sorted(len(own[0]) for own in share(step, 2, 10_000, COSTS)) == [1, 10]


def test_the_turns_of_a_long_session_share_a_micro_batch():
    turns = examples_of([(0, 100_000 + 1000 * turn, 500) for turn in range(12)])
    assert [len(batch) for batch in share(turns, 1, 4096, COSTS)[0]] == [8, 4]


@pytest.mark.parametrize("rows", [chats(2000), sessions(30)], ids=["chat", "agent"])
def test_each_round_is_even_and_little_history_is_computed_again(rows):
    step = examples_of(rows)
    alone, shared = (
        np.array([[COSTS.batch(step[batch]) for batch in own] for own in share(step, ranks, 4096, COSTS)])
        for ranks in (1, 8)
    )
    assert shared.mean(0).sum() > 7 / 8 * shared.max(0).sum() and shared.sum() < 1.05 * alone.sum()


WIDTHS = {"hidden_size": 192, "target_hidden_size": 192, "intermediate_size": 512, "vocab_size": 4000}


def counted(spec, hyper, prompt, replies):
    """torch's count for the turns of one conversation."""
    head = random_head(spec, torch.float32, kind_of(spec).head)
    objective = Objective(head, torch.randn_like(head.lm_head.weight), hyper)
    objective.kernel = tiled_attention
    tokens = torch.randint(spec.vocab_size, (prompt + sum(replies),))
    aux, samples = torch.randn(len(tokens), spec.aux_width), []
    for reply in replies:
        top, end = torch.zeros(reply, 1), prompt + reply
        final = torch.randn(reply, spec.hidden_size)
        samples.append(
            Features("", tokens[:end], prompt, (aux[: end - 1],), top.long(), top, final, top[:, 0])
        )
        prompt = end
    with FlopCounterMode(display=False) as counter:
        objective(pack(samples))[0].backward()
    return counter.get_total_flops(), examples_of([(0, s.prompt_length, len(s.top_ids) - 1) for s in samples])


@pytest.mark.parametrize(
    ("changes", "hyper", "prompt", "replies"),
    [
        ({}, Hyperparameters(freeze_output=True), 44, [77]),
        ({"draft_vocab_size": 4000}, Hyperparameters(unroll=5), 44, [77]),
        ({}, Hyperparameters(), 3000, [10]),
        ({}, Hyperparameters(), 3000, [150, 100, 200]),
        ({"attention": LatentSpec(96, 64, 32, 16, 32)}, Hyperparameters(), 3000, [100]),
        ({"num_hidden_layers": 2}, Hyperparameters(), 3000, [100]),
    ],
    ids=["chat", "large-output", "long-prompt", "turns", "mla", "two-layers"],
)
def test_a_batchs_cost_is_within_an_eighth_of_torchs_count(monkeypatch, changes, hyper, prompt, replies):
    monkeypatch.setattr("eagle_train.ops.linear.SMALLEST_WEIGHT", 2**40)  # torch cannot count oneDNN's.
    monkeypatch.setattr(network, "CONTEXT_CHUNK", 1024)
    spec = replace(SPEC, **WIDTHS | {"attention": GroupedSpec(1, 48), "fc_norm": True} | changes)
    flops, examples = counted(spec, hyper, prompt, replies)
    assert Costs(meta_head(spec), hyper).batch(examples) == pytest.approx(flops, rel=0.125)


@pytest.mark.parametrize(
    ("kind", "changes", "hyper", "prompt", "replies"),
    [
        (DSPARK, {"draft_vocab_size": 4000}, Hyperparameters(freeze_output=True), 44, [77]),
        (DFLASH, {"draft_vocab_size": 4000, "block_size": 16}, Hyperparameters(anchors=0.5), 44, [77]),
        (DSPARK, {}, Hyperparameters(), 3000, [3]),
        (DSPARK, {}, Hyperparameters(anchors=0.25), 3000, [150, 100, 200]),
        (DSPARK, {"attention": LatentSpec(96, 64, 32, 16, 32)}, Hyperparameters(), 3000, [60]),
        (DFLASH, {"sliding_window": 1000, "sliding_layers": (1,)}, Hyperparameters(), 5000, [90]),
        (DSPARK, {}, Hyperparameters(), 3000, [400]),
    ],
    ids=["chat", "long-blocks", "long-prompt", "turns", "mla", "mixed-layers", "past-the-cap"],
)
def test_so_is_a_block_drafts(monkeypatch, kind, changes, hyper, prompt, replies):
    monkeypatch.setattr("eagle_train.ops.linear.SMALLEST_WEIGHT", 2**40)
    monkeypatch.setattr(forward, "CONTEXT_CHUNK", 1024)
    for module in ("blocks", "flops"):
        monkeypatch.setattr(f"eagle_train.drafts.block.{module}.MOST_ANCHORS", 100)
    spec = replace(kind, **WIDTHS | {"attention": GroupedSpec(1, 48)} | changes)
    flops, examples = counted(spec, hyper, prompt, replies)
    assert Costs(meta_head(spec), hyper).batch(examples) == pytest.approx(flops, rel=0.125)


@pytest.mark.parametrize(("prompt", "replies"), [(44, [77]), (3000, [10])], ids=["chat", "long-prompt"])
@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_so_is_an_mtp_layers(monkeypatch, mtp_target, family, prompt, replies):
    monkeypatch.setattr("eagle_train.ops.linear.SMALLEST_WEIGHT", 2**40)
    monkeypatch.setattr(
        "transformers.integrations.moe._grouped_mm", lambda x, weights, offs: x @ weights[0]
    )  # Nor this.
    monkeypatch.setattr(network, "CONTEXT_CHUNK", 1024)
    spec, hyper = (
        read_head_config("mtp", read_target(mtp_target(family))).spec,
        Hyperparameters(freeze_output=True),
    )
    flops, examples = counted(spec, hyper, prompt, replies)
    assert Costs(meta_head(spec), hyper).batch(examples) == pytest.approx(flops, rel=0.125)
