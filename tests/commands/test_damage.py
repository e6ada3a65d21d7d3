"""Damaged states are never trained on, whoever meets them."""

import json
import shutil
from contextlib import suppress

import pytest

import eagle_train
from eagle_train.errors import EagleTrainError
from eagle_train.run.folder import StoredRun
from eagle_train.stages import data
from eagle_train.store import shards as shard_files
from eagle_train.store import upkeep
from eagle_train.store.damage import Damaged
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


@pytest.mark.parametrize("name", ["replies/records", "replies/tokens", "features/tokens"])
def test_damage_to_the_tokens_that_all_samples_share_is_mended_from_the_other_copy(
    runs, out, target, traffic, monkeypatch, name
):
    data, asked, capture = bytearray((out / name).read_bytes()), [], EmbeddedTeacher.capture
    data[20] ^= 1
    (out / name).write_bytes(data)
    with suppress(Damaged):
        replies_of(out)
    monkeypatch.delattr(EmbeddedTeacher, "generate")
    monkeypatch.setattr(
        EmbeddedTeacher,
        "capture",
        lambda self, samples: capture(self, (asked.append(s.key) or s for s in samples)),
    )
    eagle_train.train(target=target, traffic=traffic, out=out, settings=GENTLE)
    ours, theirs = ({row["key"]: row["reply"] for row in replies_of(run)} for run in (out, runs / "finished"))
    assert ours == theirs and len(asked) == (name == "features/tokens")
    assert_similar_training(out, runs / "finished")


def test_states_are_linked_into_the_folder_that_features_points_to(runs, tmp_path):
    eagle_train.regenerate(
        from_run=runs / "captured", out=tmp_path / "run", settings={"head.aux_layers": [1, 2, 3]}
    )
    (tmp_path / "run/features").rename(tmp_path / "large")
    (tmp_path / "run/features").symlink_to(tmp_path / "large")
    eagle_train.capture(from_run=runs / "captured", out=tmp_path / "run")
    assert (tmp_path / "run/features").is_symlink() and len(shards(tmp_path / "large")) > 3
