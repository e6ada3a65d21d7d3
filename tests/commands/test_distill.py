import json
import shlex
import shutil
import stat
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.recipe.load import shipped
from eagle_train.records import Sampling
from eagle_train.run.folder import StoredRun, locked
from eagle_train.runtime.speculate import Drafting, Generation, speculate
from eagle_train.target.model import TargetModel
from eagle_train.training.backend import Backend
from eagle_train.training.loop import Trainer
from tests.support import tiny
from tests.support.runs import (
    SMALL,
    SMALL_FLAGS,
    cli,
    cli_json,
    last_checkpoint,
    lines,
    refused,
    replies_of,
    snapshot,
)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def test_a_run_leaves_a_head_a_report_and_a_serve_command(run, target):
    report = json.loads((run / "report.json").read_text())
    assert sorted(path.name for path in (run / "head").iterdir()) == ["config.json", "model.safetensors"]
    assert (report["k"], report["runtime"]["status"], report["data"]["replies"]) == (3, "passed", 60)
    *command, speculation = shlex.split(report["serve_command"])
    assert command == ["vllm", "serve", str(target), "--speculative-config"]
    assert json.loads(speculation) == {
        "method": "eagle3",
        "model": str(run / "head"),
        "num_speculative_tokens": 3,
    }
    assert stat.S_IMODE(run.stat().st_mode) == 0o700


def test_the_reports_figures_are_the_runtimes_count_on_the_test_split(long_run, target):
    """The runtime gets each test prompt, and the report only its stored states."""
    run, report = StoredRun(long_run), json.loads((long_run / "report.json").read_text())
    samples = [run.journal.read(request.key) for request in run.index if request.split == "test"]
    made = [Generation(sample.prompt, Sampling(max_tokens=40)) for sample in samples]
    head = read_head(long_run / "head", run.tensors).build(run.tensors)
    model = TargetModel(run.target, run.recipe.target, head.spec.aux_layers)
    speculate(model, head, made, Drafting(3), lambda reply: reply[-1] in tiny.STOP_IDS)
    rounds = [count for each in made for count in each.rounds]
    # The stored states are rounded, so a near-tie may flip.
    assert report["rounds"] == pytest.approx(len(rounds), abs=2)
    assert report["acceptance_length"] == pytest.approx(1 + sum(rounds) / len(rounds), abs=0.02)
    by_position = [sum(count > at for count in rounds) / len(rounds) for at in range(3)]
    assert report["per_position"] == pytest.approx(by_position, abs=0.02)


def test_training_raises_acceptance_on_unseen_requests(long_run, tmp_path):
    untrained = eagle_train.distill(from_run=long_run, out=tmp_path / "zero", epochs=0)
    trained = json.loads((long_run / "report.json").read_text())
    assert untrained["acceptance_length"] < 1.1 and trained["acceptance_length"] > 1.4
    assert eagle_train.evaluate(long_run / "head", from_run=long_run)["rounds"] == trained["rounds"]


def test_a_new_head_is_fitted_first_trains_on_noise_and_keeps_the_targets_output_layer(run, target, tmp_path):
    start, head = (load_file(run / name / "model.safetensors") for name in ("start", "head"))
    down = next(name for name in head if name.endswith("down_proj.weight"))
    assert not start[down].any() and head[down].any()
    assert head["lm_head.weight"].equal(tiny.load(target).lm_head.weight.bfloat16())
    eagle_train.train(from_run=run, out=tmp_path, settings={"train.noise": 0})
    noisy, quiet = (lines(folder / "metrics.jsonl")[0] for folder in (run, tmp_path))
    assert noisy["tokens"] == quiet["tokens"] and noisy["loss"] != pytest.approx(quiet["loss"], rel=1e-5)


def test_the_real_model_on_the_sample_traffic(tmp_path):
    data = shipped("data")
    arguments = "smollm2-135m", "--traffic", data, "--out", tmp_path, "--limit", 8, "--max-tokens", 12
    report = cli_json("distill", *arguments)
    assert (report["aux_layers"], report["runtime"]["status"]) == ([2, 15, 27], "passed")
    row, model = replies_of(tmp_path)[0], tiny.load(report["target"])
    assert row["reply"] == tiny.greedy(model, row["prompt"], 12, stop_ids=[2])


def test_the_stages_one_by_one_give_the_same_head(run, target, traffic, tmp_path, asked):
    for stage in ("regenerate", "capture", "train", "distill"):
        assert (tmp_path / "head").exists() == (stage == "distill")
        result = cli(stage, "--target", target, "--traffic", traffic, "--out", tmp_path, *SMALL_FLAGS)
        assert result.exit_code == 0 and "Replies" in result.stdout
    assert len(asked) == 60 and "vllm serve" in result.stdout
    torch.testing.assert_close(*(load_file(folder / "head/model.safetensors") for folder in (run, tmp_path)))


def test_from_trains_again_without_the_target(target, traffic, tmp_path):
    own = shutil.copytree(target, tmp_path / "target")
    eagle_train.capture(target=own, traffic=traffic, out=tmp_path / "data", settings=SMALL)
    shutil.rmtree(own)
    report = cli_json(
        "distill",
        "--from",
        tmp_path / "data",
        "--out",
        tmp_path / "again",
        "--set",
        "train.optimizer=adamw",
        "--set",
        "head.layers=2",
    )
    assert report["runtime"]["status"] == "not run" and report["data"]["captured"] == 60
    assert json.loads((tmp_path / "again/head/config.json").read_text())["num_hidden_layers"] == 2


def test_from_with_other_layers_keeps_the_replies_and_captures_again(run, target, tmp_path, asked):
    cli_json("capture", "--from", run, "--out", tmp_path, "--set", "head.aux_layers=1,3,7")
    row = replies_of(run)[0]
    aux, _, _ = tiny.plain_states(tiny.load(target), (row["prompt"] + row["reply"])[:-1], [1, 3, 7])
    torch.testing.assert_close(
        torch.cat(StoredRun(tmp_path).store.read(row["key"]).aux).float(), aux, rtol=0.01, atol=1e-4
    )
    assert not asked


def test_added_traffic_computes_only_the_new_rows(run, copy, target, traffic, tmp_path, asked):
    more = tiny.write_traffic(tmp_path / "more.jsonl", tiny.conversations(7, seed=5))
    report = eagle_train.distill(target=target, traffic=[more, traffic], out=copy, settings=SMALL)
    assert len(asked) == 7 and report["data"]["captured"] == 67
    assert (copy / "earlier/1/head/model.safetensors").read_bytes() == (
        run / "head/model.safetensors"
    ).read_bytes()


def test_the_best_checkpoint_is_exported_not_the_last(run, tmp_path, monkeypatch):
    scores, weights = iter([1.2, 1.9, 1.5] + [1.1] * 99), []

    def validate(self):
        weights.append(self.backend.objective.head.fc.weight.detach().bfloat16())
        return next(scores)

    monkeypatch.setattr(Trainer, "_validate", validate)
    assert eagle_train.train(from_run=run, out=tmp_path)["training"]["best_step"] == 8
    assert load_file(tmp_path / "head/model.safetensors")["fc.weight"].equal(weights[1]) and not weights[
        1
    ].equal(weights[-1])
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 2


def test_accumulation_does_not_change_the_steps(run, tmp_path):
    eagle_train.train(from_run=run, out=tmp_path, settings={"compute.micro_batch_tokens": 20})
    torch.testing.assert_close(last_checkpoint(tmp_path), last_checkpoint(run), atol=2e-4, rtol=1e-3)


def test_bfloat16_training_keeps_float32_masters_and_follows_float32(run, tmp_path):
    eagle_train.train(from_run=run, out=tmp_path, settings={"compute.precision": "bfloat16"})
    master = last_checkpoint(tmp_path)["weight/fc.weight"]
    assert master.dtype == torch.float32 and not master.equal(master.bfloat16().float())
    losses = [[row["loss"] for row in lines(folder / "metrics.jsonl")] for folder in (tmp_path, run)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02) and losses[0] != losses[1]


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(run, tmp_path, monkeypatch):
    step, calls = Backend.step, []

    def poisoned(self, batches):
        calls.append(1)
        if len(calls) == 6:
            self.objective.head.fc.weight.data[0, 0] = torch.nan
        return step(self, batches)

    monkeypatch.setattr(Backend, "step", poisoned)
    result = cli("distill", "--from", run, "--out", tmp_path, "--set", "compute.save_every=1")
    assert (
        result.exit_code == 1 and "not finite at step 6" in result.stderr and "Traceback" not in result.stderr
    )
    assert (
        max(tmp_path.glob("checkpoints/step-*")).name == "step-00000005.safetensors"
        and not (tmp_path / "head").exists()
    )
    assert all(tensor.isfinite().all() for tensor in last_checkpoint(tmp_path).values())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--max-tokens", 9], "generate.max_tokens = 24, not 9"),
        (["--temperature", 0.5], "generate.temperature"),
        (["--set", "head.aux_layers=[1,2,3]"], "head.aux_layers = [2, 4, 5], not [1, 2, 3]"),
        (["--epochs", 5], "train.epochs = 2, not 5"),
        (["--limit", 20], "requests that this traffic lacks"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_overwritten(copy, target, traffic, flags, named):
    before = snapshot(copy)
    assert named in refused(
        "distill", "--target", target, "--traffic", traffic, "--out", copy, *SMALL_FLAGS, *flags
    )
    assert snapshot(copy) == before


def test_bad_input_gets_one_line_and_leaves_nothing(target, traffic, tmp_path):
    out, empty, taken = tmp_path / "out", tmp_path / "empty.jsonl", tmp_path / "taken"
    empty.write_text("not json\n")
    taken.mkdir()
    (taken / "notes.txt").write_text("mine")
    usual = {"--target": target, "--traffic": traffic, "--out": out}
    for changes, named in [
        ({"--traffic": empty}, "empty.jsonl"),
        ({"--traffic": tmp_path / "absent.jsonl"}, "absent.jsonl"),
        ({"--target": tmp_path / "absent"}, "no model folder"),
        ({"--target": "not a model name"}, "neither a folder nor a model"),
        ({"--target": taken}, "has no config.json"),
        ({"--out": empty / "run"}, "Cannot write to"),
        ({"--out": taken}, "holds other files"),
        ({"--from": taken}, "not a run folder"),
        ({"--set": "head.aux_layers=[2,4,8]"}, "offers 1 to 7"),
    ]:
        assert named in refused("distill", *(part for pair in (usual | changes).items() for part in pair))
        assert not out.exists() and [path.name for path in taken.iterdir()] == ["notes.txt"]


def test_a_second_process_on_the_run_is_refused(copy, target, traffic):
    with locked(copy):
        assert "Another process" in refused(
            "distill", "--target", target, "--traffic", traffic, "--out", copy
        )


def test_a_run_that_cannot_fit_is_refused_at_the_start(target, traffic, tmp_path, monkeypatch, asked):
    arguments = "distill", "--target", target, "--traffic", traffic, "--out", tmp_path / "out"
    with monkeypatch.context() as small:
        small.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**8))
        assert "GB on each" in refused(*arguments)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "GB of disk" in refused(*arguments)
    assert not asked and not (tmp_path / "out").exists()


def test_a_later_run_format_is_refused(copy, tmp_path):
    (copy / "run.json").write_text(json.dumps({"version": 4}))
    assert "Upgrade eagle-train" in refused("distill", "--from", copy, "--out", tmp_path / "out")


def test_replies_with_nothing_to_draft_stop_the_run(target, traffic, tmp_path):
    arguments = "--target", target, "--traffic", traffic, "--out", tmp_path, "--max-tokens", 1
    assert "no reply of two tokens or more" in refused("distill", *arguments)
