"""Damaged states are never trained on, whoever meets them."""

import json
import shutil

import pytest

import eagle_train
from eagle_train.errors import EagleTrainError
from eagle_train.run.folder import StoredRun
from eagle_train.stages import data
from eagle_train.store import shards as shard_files
from eagle_train.store import upkeep
from eagle_train.teacher.embedded import EmbeddedTeacher
from tests.support.runs import GENTLE, assert_similar_training, replies_of, shards
from tests.support.stores import zero_second_half


@pytest.fixture(scope="module")
def runs(target, traffic, tmp_path_factory):
    """One that has only captured, in several shards, and the same one finished."""
    folder, options = (
        tmp_path_factory.mktemp("damage"),
        {"target": target, "traffic": traffic, "settings": GENTLE},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_files, "SHARD_BYTES", 100_000)
        eagle_train.capture(out=folder / "captured", **options)
    eagle_train.distill(out=shutil.copytree(folder / "captured", folder / "finished"), **options)
    return folder


@pytest.fixture
def out(runs, tmp_path, monkeypatch):
    """As in a store too large to be checked at the start."""
    monkeypatch.setattr(upkeep, "SECONDS_AT_A_START", 0)
    return shutil.copytree(runs / "captured", tmp_path / "run")


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_shard_that_training_finds_damaged_is_named_captured_again_and_removed(
    runs, out, target, traffic, caplog, monkeypatch, nproc
):
    store, asked, capture = StoredRun(out).store, [], EmbeddedTeacher.capture
    monkeypatch.setattr(
        EmbeddedTeacher,
        "capture",
        lambda self, samples: capture(self, (asked.append(s.key) or s for s in samples)),
    )
    theirs = sorted(key for key in store if store.record(key).shard in (1, 3))
    damaged = shards(out)[0], shards(out)[2]
    for path in damaged:
        zero_second_half(path)
    eagle_train.distill(target=target, traffic=traffic, out=out, settings=GENTLE, nproc=nproc)
    assert all(f"{path} is damaged" in caplog.text and not path.exists() for path in damaged)
    assert sorted(asked) == theirs and 0 < len(asked) < 40
    assert_similar_training(out, runs / "finished")


def test_a_disk_that_damages_all_it_is_given_ends_the_run(out, target, traffic, monkeypatch):
    def spoiling(*given, record=data._record_skips):
        record(*given)
        zero_second_half(shards(out)[-1])

    monkeypatch.setattr(data, "_record_skips", spoiling)
    with pytest.raises(EagleTrainError, match="shard is damaged"):
        eagle_train.distill(target=target, traffic=traffic, out=out, settings=GENTLE)
    assert not (out / "head").exists()


def test_replies_that_a_power_cut_zeroed_are_made_again(runs, out, target, traffic, caplog):
    for name in ("replies/tokens", "features/tokens"):
        zero_second_half(out / name)
    eagle_train.distill(target=target, traffic=traffic, out=out, settings=GENTLE)
    assert f"{out}/replies/tokens is damaged" in caplog.text
    ours, theirs = ({row["key"]: row for row in replies_of(run)} for run in (out, runs / "finished"))
    assert ours == theirs
    assert_similar_training(out, runs / "finished")


def test_eval_asks_the_target_for_the_damaged_states_of_a_run(runs, tmp_path, caplog):
    run = shutil.copytree(runs / "finished", tmp_path / "run")
    for path in shards(run):
        zero_second_half(path)
    rounds = json.loads((run / "report.json").read_text())["rounds"]
    assert (
        eagle_train.evaluate(run / "head", from_run=run)["rounds"] == rounds and "is damaged" in caplog.text
    )
