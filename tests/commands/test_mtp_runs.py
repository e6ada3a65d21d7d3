"""Fine-tuning a target's MTP layer, and every command on the result."""

import json
import shlex
import shutil

import pytest
from safetensors.torch import load_file

import eagle_train
from eagle_train.run.folder import StoredRun
from eagle_train.stages import report as report_stage
from tests.support import mtp, tiny
from tests.support.runs import (
    assert_similar_training,
    cli,
    codes,
    finish,
    last_checkpoint,
    refused,
    snapshot,
    start,
)

KIND, OWN = {"head.kind": "mtp"}, f"model.layers.{mtp.LAYERS}."
SHORT = KIND | {
    "train.epochs": 1,
    "train.batch_tokens": 200,
    "train.eval_every": 99,
    "generate.max_tokens": 12,
}


def changed(head, target):
    before, after = (load_file(each / "model.safetensors") for each in (target, head))
    return {key for key in after if not after[key].float().equal(before[key].float())}


def report_of(run):
    return json.loads((run / "report.json").read_text())


def test_the_layer_gains_and_only_its_dense_part_changes(mtp_run, mtp_target):
    target, report = mtp_target("glm4_moe"), report_of(mtp_run)
    assert (
        report["incumbent"]["row"] == "old_head"
        and report["comparison"]["old_head"]["gain_interval"][0] > 0.3
    )
    assert "longer than that of the target's MTP layer" in json.dumps(report["verdict"])
    assert report["runtime"]["status"] == "passed" and not codes(report, "error")
    keys = set(load_file(mtp_run / "head/model.safetensors"))
    assert {key for key in keys if OWN not in key} == {"model.embed_tokens.weight", "lm_head.weight"}
    dense = {key for key in keys if OWN in key and ".mlp.experts." not in key and ".mlp.gate." not in key}
    assert changed(mtp_run / "head", target) == dense
    speculation = json.loads(shlex.split(report["serve_command"])[-1])
    assert speculation == {"method": "mtp", "model": str(mtp_run / "head"), "num_speculative_tokens": 3}
    assert StoredRun(mtp_run).store.layers == (mtp.LAYERS,) and not (mtp_run / "incumbent").exists()


@pytest.mark.parametrize("family", [name for name in mtp.FAMILIES if name != "glm4_moe"])
def test_each_family_is_fine_tuned_and_its_checkpoint_left_alone(mtp_target, family, tmp_path):
    target, traffic = mtp_target(family), tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(24))
    before = snapshot(target)
    report = eagle_train.distill(target=target, traffic=traffic, out=tmp_path / "run", settings=SHORT)
    assert (
        snapshot(target) == before and report["runtime"]["status"] == "passed" and report["training"]["steps"]
    )
    assert bool(changed(tmp_path / "run/head", target)) != report["training"]["kept_old_head"]


def test_a_checkpoint_without_the_layer_is_refused_before_any_reply(mtp_target, traffic, tmp_path):
    target = shutil.copytree(mtp_target("glm4_moe"), tmp_path / "target")
    mtp.change_tensors(target, lambda old: {key: old[key] for key in old if OWN not in key})
    flags = "--target", target, "--traffic", traffic, "--out", tmp_path / "run", "--set=head.kind=mtp"
    assert f"lacks the tensor {OWN}" in refused("distill", *flags) and not (tmp_path / "run").exists()


def test_a_folder_named_mtp_is_not_taken_for_the_targets_layer(mtp_run, tmp_path, monkeypatch):
    shutil.copytree(mtp_run / "head", tmp_path / "mtp")
    monkeypatch.chdir(tmp_path)
    shipped = report_of(mtp_run)["comparison"]["old_head"]["rounds"]
    evaluated = eagle_train.evaluate("mtp", from_run=mtp_run, report=tmp_path / "r.html")
    assert evaluated["rounds"] < evaluated["comparison"]["incumbent"]["rounds"] == shipped
    again = eagle_train.distill(from_run=mtp_run, out="run", epochs=0)
    assert again["rounds"] == shipped


def test_experts_can_be_trained_too(mtp_run, mtp_target, tmp_path):
    eagle_train.train(from_run=mtp_run, out=tmp_path, epochs=1, settings={"train.freeze_experts": False})
    assert {f"{OWN}mlp.experts.3.up_proj.weight", f"{OWN}mlp.gate.weight"} < changed(
        tmp_path / "head", mtp_target("glm4_moe")
    )


def test_a_layer_that_got_worse_is_exported_as_it_began(mtp_run, tmp_path):
    report = eagle_train.distill(
        from_run=mtp_run, init=mtp_run / "head", out=tmp_path, epochs=1, settings={"train.learning_rate": 3.0}
    )
    assert "no_gain" in codes(report) and not changed(tmp_path / "head", mtp_run / "head")
    assert report["comparison"]["incumbent"]["gain_interval"][0] > 0, "the shipped layer is a baseline too"
    assert not report["verdict"]["ship"]


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_quantized_layer_is_judged_as_it_is_written(mtp_run, mtp_target, tmp_path, monkeypatch, spoiled):
    old = shutil.copytree(mtp_run / "head" if spoiled else mtp_target("glm4_moe"), tmp_path / "old")
    mtp.change_tensors(old, lambda tensors: mtp.quantized(tensors, "fp8")[0])
    if spoiled:
        monkeypatch.setattr(
            "eagle_train.drafts.mtp.files.rewritten",
            lambda stored, stem, x, _: (0 * x).to(stored.get(f"{stem}.weight", x).dtype),
        )
    training = eagle_train.train(from_run=mtp_run, init=old, out=tmp_path / "run", epochs=2)["training"]
    assert training["validation_acceptance_length"] > training["old_head"]["validation"]
    assert training["kept_old_head"] == spoiled == (not changed(tmp_path / "run/head", old))
    if not spoiled:
        assert training["validation_after_export"] == pytest.approx(
            training["validation_acceptance_length"], rel=0.05
        )


def test_two_ranks_train_as_one(mtp_run, tmp_path):
    flags = "--epochs", 1, "--set=train.batch_tokens=3000", "--set=train.eval_every=99"
    assert cli("train", "--from", mtp_run, "--out", tmp_path / "one", *flags).exit_code == 0
    finish(start("train", "--from", mtp_run, "--out", tmp_path / "two", "--nproc", 2, *flags))
    assert_similar_training(tmp_path / "two", tmp_path / "one")
    assert not [
        name for name in last_checkpoint(tmp_path / "two") if "mlp.experts" in name or "lm_head" in name
    ]


def test_a_finished_run_is_measured_again_for_a_vllm_that_runs_it_otherwise(mtp_run, tmp_path, monkeypatch):
    measured, measure = [], report_stage._measured
    monkeypatch.setattr(report_stage, "_measured", lambda *given: measured.append(1) or measure(*given))
    for version, times in [("0.35", 1), ("0.34", 1), ("0.33", 2)]:
        eagle_train.distill(
            from_run=mtp_run, out=tmp_path, epochs=0, settings={"server.vllm_version": version}
        )
        assert len(measured) == times


def test_a_lost_head_is_exported_again(mtp_run, mtp_target, tmp_path):
    copy = shutil.copytree(mtp_run, tmp_path / "run")
    (copy / "head/model.safetensors").unlink()
    options = {"target": mtp_target("glm4_moe"), "traffic": mtp_run.parent / "chat.jsonl", "max_tokens": 20}
    eagle_train.distill(out=copy, settings=KIND, **options)
    assert (copy / "head/model.safetensors").read_bytes() == (mtp_run / "head/model.safetensors").read_bytes()


@pytest.mark.parametrize("tuned", [False, True])
def test_the_other_commands_take_it(mtp_run, mtp_target, traffic, tuned):
    head, target = mtp_run / "head" if tuned else "mtp", mtp_target("glm4_moe")
    assert eagle_train.verify(head, target=target)["runtime"]["status"] == "passed"
    model, prompt = (
        tiny.load(target),
        eagle_train.generate(head, target=target, prompt="card", max_tokens=12, tree=6),
    )
    assert (
        prompt["token_ids"]
        == eagle_train.generate(head, target=target, prompt="card", max_tokens=12, k=1)["token_ids"]
    )
    diagnosed = eagle_train.diagnose(head, target=target, traffic=traffic, limit=6, max_tokens=12)
    assert diagnosed["layers_tried"] == [model.config.num_hidden_layers]


def test_only_an_exported_layer_is_pushed(mtp_run, mtp_target):
    pushed = eagle_train.push(mtp_run / "head", "team/layer", dry_run=True)
    assert (
        sorted(pushed["files"]) == ["README.md", "config.json", "model.safetensors"]
        and '"mtp"' in pushed["card"]
    )
    target = mtp_target("glm4_moe")
    assert "is the whole target" in refused("push", target, "team/layer", "--target", target, "--dry-run")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("head.aux_layers=[2]", "head.aux_layers does not apply"),
        ("head.layers=2", "head.layers does not apply"),
        ("head.attention=mla", "the target's rope and attention"),
        ("train.freeze_output=false", "the target's output layer"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(mtp_target, flag, words):
    assert words in refused(
        "plan", "--target", mtp_target("glm4_moe"), "--set=head.kind=mtp", f"--set={flag}"
    )


@pytest.mark.parametrize(("version", "severity"), [("0.33", ["error"]), (None, ["warning"]), ("0.34", [])])
def test_a_path_that_vllm_would_take_for_another_kind_is_found(
    mtp_run, mtp_target, tmp_path, version, severity
):
    head = shutil.copytree(mtp_run / "head", tmp_path / "eagle-train/head")
    settings = {"server.vllm_version": version}
    found = eagle_train.verify(head, target=mtp_target("glm4_moe"), config_only=True, settings=settings)[
        "findings"
    ]
    assert [each["severity"] for each in found if "'eagle-'" in each["message"]] == severity
    assert any("for the other way" in each["message"] for each in found) == (version == "0.33")
