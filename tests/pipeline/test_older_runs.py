"""A run whose `start.json` is of version 1 opens, and trains on as it began.

`run-1.tar.xz` is a finished run that the last release of that format made, on a tiny random target. Its
`traffic.jsonl` is `tiny.conversations(40)`, and `@TARGET@` stands for the target's folder.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import eagle_train
from eagle_train.pipeline.run import Run
from tests.support.runs import last_checkpoint, lines

SETTINGS = {"generate.max_tokens": 12, "train.batch_tokens": 64, "train.eval_every": 4}


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text().replace("@TARGET@", str(tmp_path / "run/target")))
    return tmp_path / "run"


def again(old, out, changed=None, **more):
    traffic, settings = old.parent / "traffic.jsonl", SETTINGS | (changed or {})
    return eagle_train.distill(target=old / "target", traffic=traffic, out=out, settings=settings, **more)


def test_it_resumes_to_the_weights_that_its_release_reached(old, tmp_path):
    out = shutil.copytree(old, tmp_path / "out", ignore=shutil.ignore_patterns("report.*", "head"))
    max(out.glob("checkpoints/step-*")).unlink()
    for _ in range(2):
        report = again(old, out)
    assert report["rounds"] == json.loads((old / "report.json").read_text())["rounds"]
    torch.testing.assert_close(last_checkpoint(out), last_checkpoint(old), atol=2e-4, rtol=1e-3)
    for key in ("learning_rate", "loss"):
        ours, theirs = ([row[key] for row in lines(run / "metrics.jsonl")] for run in (out, old))
        assert ours == pytest.approx(theirs, rel=1e-4)
    with pytest.raises(eagle_train.InputError, match="epochs = 3, not 10"):
        again(old, out, epochs=10)


@pytest.mark.parametrize("key, value", [("freeze_output", True), ("noise", 0.5)])
def test_it_refuses_a_key_that_its_release_lacked(old, key, value):
    with pytest.raises(eagle_train.InputError, match=f"train.{key} = unset"):
        again(old, old, {f"train.{key}": value})
    again(old, old)


def test_from_it_a_new_head_gets_todays_defaults_and_what_was_chosen(old, tmp_path):
    eagle_train.train(from_run=old, out=tmp_path / "new")
    new = Run(tmp_path / "new")
    assert (new.recipe.train.epochs, new.recipe.train.batch_tokens) == (None, 64)
    assert new.start()["method"]["weight_decay"] > 0
