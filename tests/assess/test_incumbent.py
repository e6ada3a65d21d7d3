"""A report's baseline is what is served today."""

import json
import shutil

import pytest

import eagle_train
from eagle_train.assess.report.verdict import decide
from eagle_train.recipe.vllm import Vllm
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.run.incumbent import shipped_draft
from eagle_train.store.keys import as_keys
from eagle_train.target.spec import read_target
from tests.assess.test_report import Page
from tests.support import mtp, tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import SMALL, cli, codes, refused, shard_bytes

SERVABLE = {"server.args": ["--model-impl", "transformers"]}
"""vLLM's own class for GLM-4.5 takes no EAGLE-3 head."""
QUICK = SMALL | {"generate.max_tokens": 10, "train.epochs": 0}


def failed(report):
    return [check["message"] for check in report["verdict"]["checks"] if not check["passed"]]


def no_target(monkeypatch):
    monkeypatch.setattr(
        "eagle_train.assess.replies.open_teacher", lambda *_: pytest.fail("the target was asked")
    )


@pytest.fixture(scope="module")
def beside(mtp_target, mtp_run, tmp_path_factory):
    """An EAGLE-3 head for a target whose MTP layer is good. So few steps train it that it is worse."""
    folder = tmp_path_factory.mktemp("beside")
    target = shutil.copytree(mtp_target("glm4_moe"), folder / "target")
    mtp.change_tensors(target, lambda old: old | mtp.load_file(mtp_run / "head/model.safetensors"))
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(240, seed=2))
    options = {"target": target, "traffic": traffic, "max_tokens": 12, "out": folder / "run"}
    settings = SERVABLE | {"train.epochs": 1, "train.fitted_start": False, "train.learning_rate": 0.001}
    return options, settings, eagle_train.distill(settings=settings, **options)


def test_a_head_that_is_worse_than_the_mtp_layer_does_not_ship(beside):
    options, _, report = beside
    row = report["comparison"]["incumbent"]
    assert (
        report["incumbent"]["name"] == "mtp" and row["gain_interval"][1] < 0 and not report["verdict"]["ship"]
    )
    assert "not clearly longer than that of the target's MTP layer" in " ".join(failed(report))
    assert "The target's MTP layer" in Page(options["out"] / "report.html").text
    # Its states came beside the head's. Those of a capture of its own give the same.
    own = options["out"].with_name("own")
    eagle_train.capture(from_run=options["out"], out=own, settings={"head.kind": "mtp"})
    assert eagle_train.evaluate("mtp", from_run=own)["rounds"] == pytest.approx(row["rounds"], abs=1)


def test_its_states_are_kept_for_the_test_split_alone_and_plan_says_their_size(beside):
    options, settings, _ = beside
    run = StoredRun(options["out"])
    assert set(splits.keys(run, "test")) <= set(run.incumbent_store) and run.incumbent_store.layers == (
        mtp.LAYERS,
    )
    assert {run.index.find(key).split for key in run.incumbent_store} == {
        "test"
    } and mtp.LAYERS not in run.store.layers
    planned = eagle_train.plan(settings=settings, sample=40, **options)
    assert planned["incumbent"] == "mtp" and "128 more bytes for each token" in json.dumps(
        planned["findings"]
    )
    assert planned["estimates"]["incumbent_bytes"] == pytest.approx(
        shard_bytes(run.incumbent_store.folder), rel=0.35
    )


def test_a_later_run_and_eval_reuse_them(beside, tmp_path, monkeypatch):
    options, _, report = beside
    no_target(monkeypatch)
    again = eagle_train.distill(from_run=options["out"], out=tmp_path / "run", epochs=0)
    evaluated = eagle_train.evaluate(
        options["out"] / "head", from_run=tmp_path / "run", report=tmp_path / "r.html"
    )
    assert {each["comparison"]["incumbent"]["rounds"] for each in (again, evaluated, report)} == {
        report["comparison"]["incumbent"]["rounds"]
    }


def test_without_them_from_leaves_the_target_alone_and_the_verdict_says_so(beside, tmp_path, monkeypatch):
    options, _, report = beside
    source = shutil.copytree(options["out"], tmp_path / "source", ignore=shutil.ignore_patterns("incumbent"))
    commands = [
        lambda **more: eagle_train.distill(from_run=source, out=tmp_path / "run", epochs=0, **more),
        lambda **more: eagle_train.evaluate(
            source / "head", from_run=source, report=tmp_path / "r.html", **more
        ),
    ]
    for command in commands:
        with monkeypatch.context() as patch:
            no_target(patch)
            result = command()
        assert "incumbent" not in result["comparison"] and "could not be scored" in " ".join(failed(result))
        assert "--incumbent mtp" in " ".join(result["verdict"]["not_run"])
        rounds = command(incumbent="mtp")["comparison"]["incumbent"]["rounds"]
        assert rounds == pytest.approx(report["comparison"]["incumbent"]["rounds"], abs=1)


def test_a_finished_run_is_judged_again_beside_another_incumbent(beside, tmp_path):
    options, settings, report = beside
    options = options | {"out": shutil.copytree(options["out"], tmp_path / "run"), "settings": settings}
    assert eagle_train.distill(**options)["comparison"] == report["comparison"]
    assert list(eagle_train.distill(incumbent="ngram", **options)["comparison"]) == ["head", "ngram"]
    itself = eagle_train.distill(
        incumbent=shutil.copytree(options["out"] / "head", tmp_path / "head"), **options
    )
    assert itself["comparison"]["incumbent"]["gain_interval"] == [0, 0]


def test_damaged_states_are_captured_again_and_forgotten_ones_erased(beside, tmp_path):
    options, settings, report = beside
    options = options | {"out": shutil.copytree(options["out"], tmp_path / "run"), "settings": settings}
    (shard,) = (options["out"] / "incumbent").rglob("*.shard")
    shard.write_bytes(bytes(shard.stat().st_size))
    (options["out"] / "report.json").unlink()
    rounds = eagle_train.distill(**options)["comparison"]["incumbent"]["rounds"]
    assert rounds == pytest.approx(report["comparison"]["incumbent"]["rounds"], abs=1)
    eagle_train.forget(options["out"], "c2-0")
    assert not (options["out"] / "incumbent").exists()


def test_under_a_disk_cap_they_are_streamed(mtp_target, traffic, tmp_path):
    settings = QUICK | {"store.max_gb": 0.0005}
    report = eagle_train.distill(
        target=mtp_target("glm4_moe"), traffic=traffic, out=tmp_path, settings=settings
    )
    assert "incumbent" in report["comparison"] and not (tmp_path / "incumbent").exists()


@pytest.mark.parametrize("fault", ["another family", "stripped"])
def test_a_declared_layer_that_cannot_run_blocks_the_verdict_and_an_absent_one_does_not(
    mtp_target, traffic, tmp_path, fault
):
    target = shutil.copytree(mtp_target("glm4_moe"), tmp_path / "target")
    if fault == "stripped":
        mtp.change_tensors(
            target, lambda old: {key: old[key] for key in old if f"layers.{mtp.LAYERS}." not in key}
        )
    else:
        config = json.loads((target / "config.json").read_text()) | {"num_nextn_predict_layers": 2}
        (target / "config.json").write_text(json.dumps(config))
    report = eagle_train.distill(target=target, traffic=traffic, out=tmp_path / "run", settings=QUICK)
    assert ("has 2 MTP layers" in " ".join(report["verdict"]["not_run"])) == (fault != "stripped")
    assert ("could not be scored" in " ".join(failed(report))) == (fault != "stripped")


def test_a_named_head_of_other_layers_is_scored_where_the_server_has_them(run, target, traffic, tmp_path):
    (states := tmp_path / "states").mkdir()
    options = {"target": target, "traffic": traffic, "incumbent": run / "head"}
    for name, layers in {"all": (1, 2, 4, 5, 8), "few": (1, 4, 8)}.items():
        with serving(Mock(target, states, layers)) as mock:
            settings = QUICK | {"head.aux_layers": [1, 4]}
            report = eagle_train.distill(out=tmp_path / name, server=mock.url, settings=settings, **options)
        assert ("incumbent" in report["comparison"]) == (name == "all")
    assert StoredRun(tmp_path / "all").incumbent_store.layers == (2, 5)
    assert (
        "extracts the layers [1, 4, 8]" in " ".join(report["verdict"]["not_run"])
        and not report["verdict"]["ship"]
    )
    line = eagle_train.plan(settings=settings, **options)["extraction_command"]
    assert "[1, 2, 4, 5, 8]" in line


def test_eval_shows_a_named_incumbent_without_a_page(run, long_run):
    result = cli("eval", long_run / "head", "--from", long_run, "--incumbent", run / "head")
    assert f"for {run / 'head'}; the gain is +" in result.stdout
    assert "no model folder" in refused("eval", run / "head", "--from", run, "--incumbent", "./absent")


@pytest.mark.parametrize(("words", "approximate"), [(1, False), (20, True)])
def test_sparse_attention_is_called_approximate_past_its_limit(mtp_target, tmp_path, words, approximate):
    traffic = tiny.write_traffic(
        tmp_path / "chat.jsonl", [{"messages": [{"role": "user", "content": "card " * words}]}]
    )
    result = eagle_train.evaluate("mtp", target=mtp_target("glm_moe_dsa"), traffic=traffic, max_tokens=8)
    assert ("approximate" in codes(result)) == approximate


def test_plan_says_that_vllm_gives_no_final_state_of_glm_5(families):
    target = families / "targets/GLM-5.1"
    (found,) = [each for each in eagle_train.plan(target=target)["findings"] if each["code"] == "incumbent"]
    assert found["severity"] == "warning" and "vLLM cannot extract that" in found["message"]
    assert "incumbent" not in codes(eagle_train.plan(target=target, incumbent="ngram"))
    assert "incumbent" not in codes(eagle_train.plan(target=families / "targets/Kimi-K2.5"))


def test_states_of_a_few_replies_do_not_decide(beside, tmp_path):
    source = StoredRun(shutil.copytree(beside[0]["out"], tmp_path / "run"))
    source.incumbent_store.keep_only(as_keys(splits.keys(source, "test")[:2]))
    result = eagle_train.evaluate(source.folder / "head", from_run=source.folder, report=tmp_path / "r.html")
    assert "incumbent" not in result["comparison"] and "could not be scored" in " ".join(failed(result))


@pytest.mark.parametrize("states", [True, False], ids=["with its states", "without"])
def test_a_report_from_before_incumbents_gains_one(beside, tmp_path, states):
    options, settings, report = beside
    left_out = shutil.ignore_patterns("incumbent", *["features"] * (not states))
    folder = shutil.copytree(options["out"], tmp_path / "run", ignore=left_out)
    old = {key: report[key] for key in report if key != "incumbent"}
    old["comparison"] = {name: report["comparison"][name] for name in ("head", "ngram")}
    (folder / "report.json").write_text(json.dumps(old))
    now = eagle_train.distill(**options | {"out": folder, "settings": settings})
    assert now["rounds"] == report["rounds"] and ("incumbent" in now["comparison"]) == states
    assert ("no longer has the states" in " ".join(now["verdict"]["not_run"])) != states


def test_a_layer_in_a_file_beside_the_others_is_found(mtp_target, tmp_path):
    target = shutil.copytree(mtp_target("qwen3_5"), tmp_path / "target")
    tensors = {key: x.clone() for key, x in mtp.load_file(target / "model.safetensors").items()}
    mtp.save_file(
        {key: tensors.pop(key) for key in list(tensors) if key.startswith("mtp.")}, target / "mtp.safetensors"
    )
    mtp.change_tensors(target, lambda _: tensors)
    assert shipped_draft(read_target(target), Vllm()).spec
    eagle_train.export("mtp", target=target, out=tmp_path / "head")
    assert "mtp.fc.weight" in mtp.load_file(tmp_path / "head/model.safetensors")


def test_an_incumbent_that_is_replaced_is_scored_again_and_one_that_is_gone_is_named(run, long_run, tmp_path):
    served, out = shutil.copytree(run / "head", tmp_path / "served"), tmp_path / "run"
    lengths = []
    for head in (run / "head", long_run / "head"):
        shutil.copytree(head, served, dirs_exist_ok=True)
        report = eagle_train.distill(from_run=long_run, out=out, epochs=0, incumbent=served)
        lengths.append(report["comparison"]["incumbent"]["acceptance_length"])
    assert lengths[0] < lengths[1]
    shutil.rmtree(served)
    assert eagle_train.compare(out / "head", from_run=out)["best"] and eagle_train.evaluate(
        out / "head", from_run=out
    )
    assert "The incumbent cannot be used" in refused("train", "--from", out, "--out", tmp_path / "next")


@pytest.mark.parametrize(
    ("ratios", "named", "ships"),
    [
        ((1.3, 1.0), True, True),
        ((1.3, 1.0), False, False),
        ((1.3, 0.9), True, False),
        ((1.04, 1.0), True, False),
    ],
)
def test_only_a_clear_timing_of_a_named_server_stands_in_for_a_score(long_run, ratios, named, ships):
    report = json.loads((long_run / "report.json").read_text())
    report["incumbent"] = {"name": "mtp", "title": "the layer", "row": None, "obstacle": "No states."}
    report["speed"] = [{"concurrency": 4**at, "incumbent_speedup": ratio} for at, ratio in enumerate(ratios)]
    assert decide(report | {"incumbent_server": {"named": named}})["ship"] == ships
