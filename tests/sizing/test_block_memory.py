"""A block draft's memory, counted on meta tensors at the sizes of real drafts."""

from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.block.forward import CONTEXT_CHUNK
from eagle_train.drafts.kinds import meta_head
from eagle_train.drafts.packing import BatchShape, pack
from eagle_train.ops import flex
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Hyperparameters
from eagle_train.sizing import memory
from eagle_train.sizing.estimate import memory_bytes
from eagle_train.training.defaults import SCARCE_BLOCKS
from eagle_train.training.objective import Objective
from tests.support.lengths import K3_DSPARK, QWEN_DSPARK
from tests.support.peaks import Peak, flex_kernel

META = torch.device("meta")
METHOD = Hyperparameters(state_loss=14.0, freeze_output=True)
PLAIN = {"markov_rank": 0, "enable_confidence_head": False, "sample_from_anchor": False}
QWEN_DFLASH = replace(QWEN_DSPARK, block_size=16, draft_vocab_size=32_768, **PLAIN)
LONGEST = 100_000, 32_000


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda compiled: flex_kernel)


def on_meta(spec, method, prompt, replies):
    """The objective, and the turns of one conversation."""
    head, samples = meta_head(spec), []
    head.draft_ids = torch.arange(spec.draft_vocab_size)
    objective = Objective(head, torch.empty_like(head.lm_head.weight), method).to(META, torch.bfloat16)
    objective.kernel = flex.fused_attention
    for reply in replies:
        top, end = torch.zeros(reply, 1), prompt + reply
        aux, final = torch.empty(end - 1, spec.aux_width, device=META), torch.empty(reply, 1).bfloat16()
        tokens, states = torch.zeros(end).long(), (aux.bfloat16(),)
        samples.append(Features(str(end), tokens, prompt, states, top.long(), top, final, top[:, 0]))
        prompt = end
    batch = pack(samples, META)
    return objective, replace(batch, final=batch.aux.new_empty(len(batch.live), spec.hidden_size))


def counted(function, objective, batch):
    """The most that it adds."""
    with Peak() as peak:
        peak.add([*objective.parameters(), *objective.buffers(), *vars(batch).values()])
        before = peak.now
        function(objective, batch)
    return peak.most - before


def step(objective, batch):
    objective(batch)[0].backward()


CASES = {
    "qwen-short": (QWEN_DSPARK, METHOD, 44, [77]),
    "qwen-chat": (QWEN_DSPARK, METHOD, 2000, [128] * 32),
    "qwen-longest": (QWEN_DSPARK, METHOD, LONGEST[0], LONGEST[1:]),
    "qwen-few-anchors": (QWEN_DSPARK, replace(METHOD, anchors=0.25), 2000, [512] * 8),
    "dflash-continued": (QWEN_DFLASH, Hyperparameters(), 2000, [500] * 3),
    "dspark-continued": (QWEN_DSPARK, Hyperparameters(), 2000, [500]),
    "k3-chat": (replace(K3_DSPARK, intermediate_size=14_336), replace(METHOD, anchors=0.5), 2000, [128] * 32),
    "k3-scarce": (
        replace(K3_DSPARK, intermediate_size=14_336),
        replace(METHOD, **SCARCE_BLOCKS),
        2000,
        [128] * 32,
    ),
    "dflash-scarce": (replace(QWEN_DFLASH, block_size=8), replace(METHOD, **SCARCE_BLOCKS), 2000, [128] * 32),
    "k3-agent": (K3_DSPARK, METHOD, 96_000, [512] * 8),
    "k3-longest": (K3_DSPARK, METHOD, LONGEST[0], LONGEST[1:]),
}


def estimate(objective, batch):
    shape = BatchShape(len(batch.live), len(batch.aux), alone=len(batch.keys) == 1)
    return objective.head.step_bytes(objective.hyper, shape, 2, on_gpu=True)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_steps_estimate_is_at_most_a_quarter_above_its_peak(case):
    made = on_meta(*case)
    assert (peak := counted(step, *made)) <= estimate(*made) <= 1.25 * peak


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (
            (QWEN_DSPARK, METHOD, CONTEXT_CHUNK - 510, [512]),
            (QWEN_DSPARK, METHOD, CONTEXT_CHUNK - 509, [512]),
        ),
        ((K3_DSPARK, METHOD, 256, [800] * 2), (K3_DSPARK, METHOD, 256, [810] * 2)),
    ],
    ids=["rows", "slots"],
)
def test_past_a_threshold_a_step_takes_less_and_the_estimate_covers_both_sides(smaller, larger):
    kept, again = (counted(step, *on_meta(*case)) for case in (smaller, larger))
    assert again / 0.6 < kept <= estimate(*on_meta(*larger)) <= 1.25 * kept


def test_memory_is_linear_in_the_context_and_a_reply_past_the_cap_adds_only_its_rows():
    first, second, third = (
        counted(step, *on_meta(QWEN_DSPARK, METHOD, rows, [2000])) for rows in (130_000, 195_000, 260_000)
    )
    assert third - second == pytest.approx(second - first, rel=0.05)
    assert counted(step, *on_meta(QWEN_DSPARK, METHOD, *CASES["qwen-longest"][2:])) == pytest.approx(
        first, rel=0.01
    )


@pytest.mark.parametrize(("spec", "ranks"), [(QWEN_DSPARK, 1), (K3_DSPARK, 8)], ids=["qwen3-8b", "kimi-k3"])
def test_the_longest_sample_fits_80_gb_and_scoring_takes_no_more_than_its_step(spec, ranks):
    rows = BatchShape(LONGEST[1], sum(LONGEST), alone=True)
    assert memory.peak_bytes(Recipe(), spec, METHOD, rows, ranks, on_gpu=True) < 80e9

    @torch.no_grad()
    def score(objective, batch):
        objective.head.greedy_drafts(batch, [15], objective.kernel)

    one_part, three = (on_meta(spec, METHOD, rows.total - reply, [reply]) for reply in (545, 1633))
    assert (
        counted(score, *three)
        < 1.05 * counted(score, *one_part)
        < three[0].head.step_bytes(METHOD, rows, 2, True)
    )


def test_without_traffic_the_estimate_covers_the_longer_blocks_of_ample_traffic():
    def planned(**train):
        return memory_bytes(
            Recipe().changed(train={"anchors": 1.0, **train}), QWEN_DSPARK, None, 8, on_gpu=True
        )

    assert planned(block_decay=0.5) < 0.9 * planned(block_decay=0.8) < planned()
