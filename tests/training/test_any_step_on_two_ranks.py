"""Whatever paths their batches take, two ranks under real DeepSpeed take the step of one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from eagle_train.processes import free_port
from eagle_train.training.costs import Costs
from eagle_train.training.sharing import share
from tests.support.drawn_steps import LIVE_ROWS, MICRO_BATCH, ROWS, TIME_LIMIT, draw_cases
from tests.support.synthetic import random_head

CASES = list(draw_cases())
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.01}
"""In bfloat16, rounding depends on which samples share a batch. A misplaced gradient is off by about 1."""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    ranks = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.drawn_steps", folder, *rank],
            cwd=Path(__file__).parents[2],
            env=os.environ | ({**ranks, "RANK": rank, "LOCAL_RANK": rank} if rank else {}),
        )
        for rank in ("", "0", "1")
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"outcome-{rank}.pt") for rank in (None, 0, 1)]


def test_the_draws_lie_on_both_sides_of_every_threshold_and_leave_ranks_uneven():
    shares = [
        [[list(step[rows]) for rows in own] for own in share(step, 2, MICRO_BATCH, costs)]
        for case in CASES
        for costs in [Costs(random_head(**case.head), case.method)]
        for step in case.steps
    ]
    alone = [batch[0] for ranks in shares for own in ranks for batch in own if len(batch) == 1]
    assert {x + more for x in LIVE_ROWS for more in (0, 1)} <= {item.supervised for item in alone}
    assert {x + more for x in ROWS for more in (0, 1)} <= {i.prompt_tokens + i.supervised - 1 for i in alone}
    busy = [[sum(map(bool, own)) for own in ranks] for ranks in shares]
    assert any(0 in counts for counts in busy) and any(0 < min(counts) < max(counts) for counts in busy)


@pytest.mark.parametrize(
    "index", range(len(CASES)), ids=[f"{c.stage}-{c.precision}-{'-'.join(c.zero)}" for c in CASES]
)
def test_two_ranks_take_the_step_of_one_process(outcomes, index):
    alone, first, second = (outcome["cases"][index] for outcome in outcomes)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for got, want in zip(first, alone, strict=True):
        errors = {name: float((got[name] - value).norm() / value.norm()) for name, value in want.items()}
        assert max(errors.values()) <= TOLERANCES[CASES[index].precision], errors


def test_gradients_wait_as_long_as_we_ask_and_no_timer_stops_the_device(outcomes):
    assert (outcomes[1]["seconds"], outcomes[1]["timed"]) == (TIME_LIMIT.total_seconds(), False)
