"""A finished run vouches only for the head that it exported, and at the place where that now is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.run.folder import StoredRun
from tests.commands.test_older_runs import again, from_its_log, unpacked
from tests.support.runs import SMALL, SMALL_FLAGS, cli, shards, snapshot


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


def one_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def edited(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.5}))


def deleted(path):
    path.unlink()


WEIGHTS, CONFIG = "model.safetensors", "config.json"
DAMAGE = [(WEIGHTS, cut), (WEIGHTS, one_bit), (WEIGHTS, deleted), (CONFIG, edited), (CONFIG, deleted)]


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "moved")


@pytest.fixture
def arguments(target, traffic, copy):
    return "--target", target, "--traffic", traffic, "--out", copy, *SMALL_FLAGS


def files(run):
    return {path.name: path.read_bytes() for path in (run / "head").iterdir()}


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_a_damaged_file_is_named_and_exported_again(run, copy, arguments, name, damage):
    for command in ("distill", "train"):
        damage(copy / "head" / name)
        damaged = files(copy).get(name)
        result = cli(command, *arguments)
        assert f"{copy / 'head' / name} is " in result.stderr and str(copy / "head") in result.stdout
        assert files(copy) == files(run)
        assert damaged is None or (copy / "replaced" / name).read_bytes() == damaged
    assert "exported again" not in cli("train", *arguments).stderr


def test_every_changed_file_is_kept_and_leaves_with_its_head(copy, arguments):
    for content in (b"first", b"second"):
        (copy / "head" / WEIGHTS).write_bytes(content)
        cli("train", *arguments)
    eagle_train.forget(copy, StoredRun(copy).index.names()[0])
    assert {path.read_bytes() for path in (copy / "earlier/1/replaced").iterdir()} == {b"first", b"second"}
    assert not (copy / "replaced").exists()


@pytest.mark.parametrize("damage", [edited, deleted])
def test_the_config_comes_back_without_a_checkpoint(run, copy, arguments, damage):
    damage(copy / "head" / CONFIG)
    shutil.rmtree(copy / "checkpoints")
    assert cli("distill", *arguments).exit_code == 0 and files(copy) == files(run)


@pytest.mark.parametrize(
    ("name", "damage", "lost"),
    [*((*each, "checkpoints") for each in DAMAGE[1:3]), *((*each, "start") for each in DAMAGE[1:4])],
)
def test_without_its_source_the_fix_is_given_and_no_serve_line(copy, arguments, name, damage, lost):
    damage(copy / "head" / name)
    shutil.rmtree(copy / lost)
    for command in ("distill", "train"):
        result = cli(command, *arguments)
        assert result.exit_code == 1 and not result.stdout
        assert str(copy / "head" / name) in result.stderr and "Restore it from a copy" in result.stderr


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_head_that_training_left_as_it_was_comes_back_too(run, long_run, tmp_path, epochs):
    settings = {"train.learning_rate": 3.0, "head.grow_vocab": False}
    options = {"from_run": run, "init": long_run / "head", "epochs": epochs, "settings": settings}
    assert eagle_train.train(out=tmp_path, **options)["training"]["kept_old_head"] == bool(epochs)
    before = files(tmp_path)
    cut(tmp_path / "head" / WEIGHTS)
    eagle_train.train(out=tmp_path, **options)
    assert files(tmp_path) == before


def test_frozen_weights_that_were_damaged_too_are_not_exported(copy, arguments):
    weights = load_file(copy / "start" / WEIGHTS)
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * 2}, copy / "start" / WEIGHTS)
    cut(copy / "head" / WEIGHTS)
    assert "Restore it from a copy" in cli("distill", *arguments).stderr


@pytest.mark.parametrize("lost", [["head"], ["head", "checkpoints"]])
def test_a_report_outlives_a_deleted_head_only_if_the_same_head_comes_back(run, copy, target, traffic, lost):
    report = json.loads((copy / "report.json").read_text())
    (copy / "report.json").write_text(json.dumps(report | {"vocab_coverage": -1}))
    for name in lost:
        shutil.rmtree(copy / name)
    result = eagle_train.distill(target=target, traffic=traffic, out=copy, settings=SMALL)
    assert (result["vocab_coverage"] == -1) == (lost == ["head"]) and files(copy).keys() == files(run).keys()


def test_push_uploads_no_damaged_head(run, copy, monkeypatch):
    uploaded = {}
    monkeypatch.setattr("eagle_train.commands.push.check_access", lambda hub: None)
    monkeypatch.setattr(
        "eagle_train.hub.publish.upload",
        lambda hub, named, message: uploaded.update(weights=named[WEIGHTS].read_bytes()) or ("", True, []),
    )
    one_bit(copy / "head" / WEIGHTS)
    before = snapshot(copy)
    with pytest.raises(eagle_train.EagleTrainError, match=WEIGHTS):
        eagle_train.push(copy / "head", "team/head", dry_run=True)
    assert snapshot(copy) == before
    eagle_train.push(copy / "head", "team/head")
    assert uploaded["weights"] == files(run)[WEIGHTS]


@pytest.mark.parametrize(("archive", "rerun"), [("run-1.tar.xz", again), ("run-2.tar.xz", from_its_log)])
@pytest.mark.parametrize(("name", "damage"), [(None, None), *DAMAGE[:4]])
def test_a_run_without_digests_is_checked_against_its_checkpoint(
    tmp_path, caplog, archive, rerun, name, damage
):
    old = unpacked(archive, tmp_path)
    before = files(old)
    if damage:
        damage(old / "head" / name)
    rerun(old, old)
    assert files(old) == before and ("exported again" in caplog.text) == bool(damage)
    shutil.rmtree(old / "checkpoints")
    one_bit(old / "head" / WEIGHTS)
    with pytest.raises(eagle_train.EagleTrainError, match=WEIGHTS):
        rerun(old, old)


def without_digests_or_checkpoints(run):
    outcome = json.loads((run / "outcome.json").read_text()) | {"version": 1}
    del outcome["sha256"]
    (run / "outcome.json").write_text(json.dumps(outcome))
    shutil.rmtree(run / "checkpoints")
    return run


def test_a_head_is_not_blamed_for_a_lost_copy_of_the_target(copy):
    shutil.rmtree(without_digests_or_checkpoints(copy) / "target")
    result = cli("push", copy / "head", "team/head", "--dry-run")
    assert result.exit_code == 0 and "is not compared" in result.stderr


def test_damaged_states_that_the_check_meets_are_captured_again(run, copy, arguments):
    for shard in shards(without_digests_or_checkpoints(copy) / "features"):
        data = bytearray(shard.read_bytes())
        for at in range(len(data) // 10, len(data) * 8 // 10, 500):
            data[at] ^= 255
        shard.write_bytes(data)
    result = cli("distill", *arguments)
    assert result.exit_code == 0 and "damaged" in result.stderr and files(copy) == files(run)


def shuffled_rows(path):
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": torch.roll(weights["lm_head.weight"], 1, 0)}, path)


@pytest.mark.parametrize("damage", [None, cut, deleted, shuffled_rows])
def test_with_no_checkpoint_either_it_must_load_and_score_as_reported(long_run, target, tmp_path, damage):
    old = without_digests_or_checkpoints(shutil.copytree(long_run, tmp_path / "run"))
    if damage:
        damage(old / "head" / WEIGHTS)
    result = cli("push", old / "head", "team/head", "--dry-run")
    assert (result.exit_code, str(old / "head" / WEIGHTS) in result.stderr) == (bool(damage), bool(damage))


@pytest.mark.parametrize("samples", [0, 2])
def test_a_moved_run_gives_its_present_paths(run, copy, target, traffic, tmp_path, samples):
    options = "--target", target, "--traffic", traffic, *SMALL_FLAGS, f"--set=eval.samples={samples}"
    cli("distill", *options, "--out", copy)
    shutil.rmtree(copy / "features")
    now = copy.rename(tmp_path / "elsewhere")
    shown = cli("distill", *options, "--out", now).stdout
    report, page = json.loads((now / "report.json").read_text()), (now / "report.html").read_text()
    for text in (shown, page, json.dumps(report)):
        assert str(now / "head") in text and str(copy) not in text and f"{run}/" not in text
    assert report["report"] == str(now / "report.html") and report["serve_command"] in shown
    assert all(str(now / "head") in report[name] for name in ("serve_command", "sglang_command"))
    (now / "report.html").unlink()
    cli("distill", *options, "--out", now)
    assert (now / "report.html").read_text() == page
