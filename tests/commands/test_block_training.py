"""On the defaults, a block draft trains to the same weights on two ranks, after a stop, and on streamed states."""

import shutil
import signal

import pytest
import torch

import eagle_train
from eagle_train.run.folder import StoredRun
from eagle_train.training.backend import Backend
from eagle_train.training.defaults import MOST_EPOCHS
from tests.support.runs import (
    SMALL,
    assert_similar_training,
    finish,
    last_checkpoint,
    lines,
    start,
    wait_until,
)

KINDS = "dflash", "dspark"
DEFAULTS = dict.fromkeys(key for key in SMALL if key.startswith("train."))


@pytest.fixture(scope="module")
def replies(run, tmp_path_factory):
    """Without states, so that stored and streamed runs both take theirs from a prefill."""
    folder = tmp_path_factory.mktemp("replies") / "run"
    return shutil.copytree(run, folder, ignore=shutil.ignore_patterns("features"))


@pytest.fixture(scope="module")
def alone(replies, tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        eagle_train.train(from_run=replies, out=folder, settings=DEFAULTS | {"head.kind": kind})
    return folders


def figures(folder):
    varying = dict.fromkeys(("tokens_per_second", "memory_gb"), 0)
    return [row | varying for row in lines(folder / "metrics.jsonl")]


def test_two_ranks_that_are_stopped_and_resumed_on_one_equal_one_process(alone, tmp_path):
    process = start("train", "--from", alone["dspark"], "--out", tmp_path, "--nproc", 2)
    wait_until(lambda: len(lines(tmp_path / "metrics.jsonl")) >= 8, process)
    process.send_signal(signal.SIGTERM)
    assert "Stopped" in finish(process, 1)[1] and len(figures(tmp_path)) < len(figures(alone["dspark"]))
    # The signal may land later. By then rounding has grown in the gradient's norm, as between any two runs.
    for ours, theirs in zip(figures(tmp_path)[:8], figures(alone["dspark"])[:8], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)
    eagle_train.train(from_run=alone["dspark"], out=tmp_path, nproc=1)
    assert_similar_training(tmp_path, alone["dspark"])


def test_a_resumed_run_equals_an_uninterrupted_one_exactly(alone, tmp_path, monkeypatch):
    kind, steps, step = "dflash", [], Backend.step

    def stop_at_the_sixth(*arguments):
        steps.append(1)
        if len(steps) == 6:
            raise MemoryError
        return step(*arguments)

    monkeypatch.setattr(Backend, "step", stop_at_the_sixth)
    options = {"from_run": alone[kind], "out": tmp_path, "settings": {"compute.save_every": 5}}
    with pytest.raises(MemoryError):
        eagle_train.train(**options)
    eagle_train.train(**options)
    assert len(steps) == len(figures(alone[kind])) + 1 and figures(tmp_path) == figures(alone[kind])
    torch.testing.assert_close(last_checkpoint(tmp_path), last_checkpoint(alone[kind]), rtol=0, atol=0)


def test_a_streamed_run_equals_a_stored_one(replies, alone, tmp_path):
    """Streaming alone would choose fewer epochs."""
    kind, stored = "dspark", StoredRun(alone["dspark"])
    settings = DEFAULTS | {"head.kind": kind, "store.max_gb": stored.store.size() / 5e9}
    result = eagle_train.train(from_run=replies, out=tmp_path, settings=settings, epochs=MOST_EPOCHS)
    assert result["data"]["streamed"] > 40
    assert_similar_training(tmp_path, alone[kind])
