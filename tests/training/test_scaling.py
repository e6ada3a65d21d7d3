"""The cost model on the real schedule, and the warning that comes of it."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import eagle_train
from eagle_train.recipe.model import Recipe
from eagle_train.sizing.ranks import idle_findings
from eagle_train.training.defaults import hyperparameters_for
from eagle_train.training.optimizer import orthogonalised, orthogonalising_flops
from eagle_train.training.scaling import Scaling, some_steps
from eagle_train.training.schedule import Schedule, epoch_tokens
from tests.support.lengths import KIMI, chats, examples_of, sessions
from tests.support.runs import SMALL, codes

CHAT, AGENT, MIXED = chats(1000), sessions(1), sessions(1) + chats(999, first=1)


def repeated(rows, conversations):
    some, each = examples_of(rows), rows[-1][0] + 1
    copy, row = np.divmod(np.arange(len(rows) * conversations // each, dtype=np.int32), len(rows))
    return replace(some[row], conversation=some.conversation[row] + each * copy)


def speedups(examples, *ranks, **changes):
    hyper = replace(hyperparameters_for(Recipe(), KIMI, epoch_tokens(examples)), **changes)
    steps = some_steps(Schedule(examples, hyper), 2)
    return [
        Scaling(KIMI, hyper, Recipe().compute.micro_batch_tokens).speedup(steps, count) for count in ranks
    ]


@pytest.mark.parametrize("rows", [CHAT, AGENT], ids=["chat", "agent"])
def test_at_production_size_the_defaults_give_7_times_on_8_ranks_and_45_on_64(rows):
    on_8, on_64 = speedups(repeated(rows, 500_000), 8, 64)
    assert 7 <= on_8 < 8 and 45 <= on_64 < 64


def test_the_model_sees_a_small_step_the_optimizer_and_a_lone_session():
    assert speedups(repeated(AGENT, 20_000), 64, batch_tokens=32_768)[0] < 25
    chat, mixed = repeated(CHAT, 50_000), repeated(MIXED, 500_000)
    assert speedups(chat, 64, batch_tokens=32_768)[0] < 25
    assert speedups(chat, 64, batch_tokens=32_768, optimizer="adamw")[0] > 55
    assert speedups(mixed, 64, sorted_steps=1)[0] < 32 < 42 < speedups(mixed, 64)[0]


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)])
def test_muons_cost_is_torchs_count(shape):
    with FlopCounterMode(display=False) as counter:
        orthogonalised(torch.randn(shape))
    assert orthogonalising_flops(shape) == counter.get_total_flops()


def findings(examples, ranks, **train):
    return idle_findings(Recipe().changed(compute={"nproc": ranks}, train=train), KIMI, examples)


@pytest.mark.parametrize(("rows", "conversations"), [(CHAT, 200_000), (AGENT, 10_000)], ids=["chat", "agent"])
def test_each_fix_that_the_warning_names_ends_it(rows, conversations):
    examples = repeated(rows, conversations)
    (finding,) = findings(examples, 64, batch_tokens=32_768)
    ranks, tokens = map(int, re.fullmatch(r"Use (\d+) ranks.*batch_tokens=(\d+)\.", finding.fix).groups())
    assert not findings(examples, ranks, batch_tokens=32_768) and findings(
        examples, 2 * ranks, batch_tokens=32_768
    )
    assert not findings(examples, 64, batch_tokens=tokens) and findings(
        examples, 64, batch_tokens=tokens // 2
    )


def test_scarce_data_is_not_told_to_take_a_larger_step():
    (finding,) = findings(repeated(CHAT, 1000), 64)
    assert "batch_tokens" not in finding.fix


def test_plan_warns_of_idle_ranks(target, traffic):
    for ranks, warned in ((1, False), (2, False), (64, True)):
        result = eagle_train.plan(target=target, traffic=traffic, nproc=ranks, max_tokens=24)
        assert ("idle_ranks" in codes(result)) == warned


def test_distill_warns_before_the_target_is_asked_and_again_before_training(
    target, traffic, tmp_path, caplog, monkeypatch
):
    class Reached(Exception):
        pass

    def stop(*arguments, **keywords):
        raise Reached

    settings = SMALL | {
        "train.batch_tokens": 1,
        "train.optimizer": "adamw",
    }  # Nothing for a second rank to do.
    options = {"target": target, "traffic": traffic, "nproc": 2, "settings": settings}
    for stage, early in (("stages.branch.make_data", [True]), ("stages.fit.start_ranks", [True, False])):
        caplog.clear()
        with monkeypatch.context() as patch, pytest.raises(Reached):
            patch.setattr(f"eagle_train.{stage}", stop)
            eagle_train.train(out=tmp_path, **options)
        warnings = [message for message in caplog.messages if "leaves ranks idle: 2 would" in message]
        assert [message.startswith("If replies") for message in warnings] == early
        assert all("Use one rank" in message for message in warnings)
