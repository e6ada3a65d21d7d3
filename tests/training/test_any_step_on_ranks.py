"""Whatever paths their batches take, ranks under real DeepSpeed take the step of one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from eagle_train.processes import free_port
from eagle_train.training.costs import Costs
from eagle_train.training.optimizer import orthogonalising_flops
from eagle_train.training.sharing import share
from tests.support.drawn_steps import LIVE_ROWS, MICRO_BATCH, ROWS, TIME_LIMIT, draw_cases
from tests.support.synthetic import random_head

CASES = list(draw_cases())
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.01}
"""In bfloat16, rounding depends on which samples share a batch. A misplaced gradient is off by about 1."""
MANY, ON_MANY = 9, (1, 15, 16)
"""More ranks than the head has matrices, and the cases that they take. In bfloat16, a ninth would be rounded."""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each number of ranks, each rank's."""
    folder, counts = tmp_path_factory.mktemp("steps"), {1: (), 2: (), MANY: ON_MANY}
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.drawn_steps", folder, *map(str, (ranks, *cases))],
            cwd=Path(__file__).parents[2],
            env=os.environ | env | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"},
        )
        for ranks, cases in counts.items()
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()  # Its ranks end with it.
    return {
        ranks: [torch.load(folder / f"outcome-{ranks}-{at}.pt") for at in range(ranks)] for ranks in counts
    }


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
    ("ranks", "index"),
    [
        pytest.param(ranks, index, id=f"{ranks}-{case.stage}-{case.precision}-{'-'.join(case.zero)}")
        for index, case in enumerate(CASES)
        for ranks in ((2, MANY) if index in ON_MANY else (2,))
    ],
)
def test_ranks_take_the_step_of_one_process(outcomes, ranks, index):
    alone, first, *others = (outcome["cases"][index] for outcome in outcomes[1] + outcomes[ranks])
    for other in others:
        torch.testing.assert_close([used for _, used in other], [used for _, used in first], rtol=0, atol=0)
    for got, want in ((a[0] | a[1], b[0] | b[1]) for a, b in zip(first, alone, strict=True)):
        errors = {name: float((got[name] - value).norm() / value.norm()) for name, value in want.items()}
        assert max(errors.values()) <= TOLERANCES[CASES[index].precision], errors


@pytest.mark.parametrize("ranks", [2, MANY])
def test_each_matrix_is_orthogonalised_by_one_rank_and_they_share_the_work(outcomes, ranks):
    with_muon = [index for index in outcomes[ranks][0]["cases"] if CASES[index].method.optimizer == "muon"]
    assert {CASES[index].stage for index in with_muon} == {1, 2}
    for index in with_muon:
        alone, *shared = (outcome["orthogonalised"][index] for outcome in outcomes[1] + outcomes[ranks])
        assert sorted(shape for own in shared for shape in own) == sorted(alone)
        most = max(sum(map(orthogonalising_flops, own)) for own in shared)
        if ranks == MANY:
            assert max(map(len, shared)) == len(CASES[index].steps) and not shared[-1]
        else:
            assert most < 0.55 * sum(map(orthogonalising_flops, alone))


def test_gradients_wait_as_long_as_we_ask_and_no_timer_stops_the_device(outcomes):
    assert (outcomes[2][0]["seconds"], outcomes[2][0]["timed"]) == (TIME_LIMIT.total_seconds(), False)
