"""Every command, on a pretended CUDA device that reaches no network."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import eagle_train
from eagle_train.cli import app
from tests.support import mtp, tiny
from tests.support.heads import edited
from tests.support.mock_server import Mock, serving
from tests.support.runs import cli_json

ROOT = Path(__file__).parents[2]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1}


def block_commands(folder, target, finished, head):
    data = "--target", target, "--traffic", folder / "a.jsonl"
    again = "--from", folder / "run", "--epochs", 1, "--out"
    dflash, dspark = (f"--set=head.kind={kind}" for kind in ("dflash", "dspark"))
    prompt = "generate", head, "--target", target, "--prompt", "bike", "--max-tokens", 8
    return {
        "dspark": ("distill", *again, folder / "dspark", dspark),
        "dspark mla": ("train", *again, folder / "dspark-mla", dspark, "--set=head.attention=mla"),
        "dspark continued": ("train", *again, folder / "dspark-continued", "--init", head),
        "dflash": ("distill", *again, folder / "dflash", dflash, "--set=head.sliding_window=17"),
        "dspark plan": ("plan", *data, dspark),
        "dspark eval": ("eval", head, "--from", finished),
        "dspark verify": ("verify", head, *data),
        "dspark diagnose": ("diagnose", head, *data, "--max-tokens", 8, "--limit", 2),
        "dspark generate": (*prompt, "--temperature", 1, "--rule", "probabilistic"),
        "dspark tree": (*prompt, "--tree", 4),
        "dspark export": ("export", head, "--out", folder / "dspark-export"),
        "dspark push": ("push", folder / "dspark/head", "team/head", "--dry-run"),
    }


def mtp_commands(folder):
    data = "--target", mtp.save_target(folder / "glm", "glm4_moe"), "--traffic", folder / "a.jsonl"
    short = "--max-tokens", 8, "--epochs", 1
    return {
        "mtp": ("distill", *data, *short, "--out", folder / "mtp", "--set=head.kind=mtp"),
        "beside mtp": (
            "distill",
            *data,
            *short,
            "--out",
            folder / "beside",
            "--set=server.args=[--model-impl, transformers]",
        ),
        "compare": (
            "compare",
            "mtp",
            folder / "mtp/head",
            folder / "beside/head",
            "ngram",
            "--from",
            folder / "beside",
        ),
    }


def commands(folder, target, finished, dspark, url):
    rows = [row | (SAMPLED if at % 2 else {}) for at, row in enumerate(tiny.conversations(14))]
    reply = {"role": "assistant", "content": "bike"}
    answered = [{"messages": [*row["messages"], reply]} for row in tiny.conversations(14)]
    chat, logged = (
        tiny.write_traffic(folder / name, x) for name, x in (("a.jsonl", rows), ("b.jsonl", answered))
    )
    more = tiny.write_traffic(folder / "c.jsonl", tiny.conversations(50, seed=2))
    run, head, short = folder / "run", finished / "head", ("--max-tokens", 8)
    data = "--target", target, "--traffic", chat, *short
    made = *data, "--out", run, "--epochs", 4
    again = "--from", run, "--epochs", 1, "--out"
    mla = "--set=head.attention=mla", "--set=head.layers=2", "--set=head.sliding_window=16"
    grown = "--set=head.grow_vocab=true", "--set=head.draft_vocab_size=auto"
    rounded = edited(target, folder / target.name, {}, lambda x: {name: x[name].bfloat16() for name in x})
    kept = "--target", rounded, "--traffic", logged, "--set=traffic.keep_replies=true", "--server", url
    prompt = "generate", head, "--target", target, "--prompt", "bike", *short
    cases = {
        **{stage: (stage, *made) for stage in ("regenerate", "capture", "train", "distill")},
        "mla": ("train", *again, folder / "mla", *mla),
        "continued": ("train", *again, folder / "continued", "--init", head, *grown),
        "streamed": (
            "train",
            *kept,
            "--epochs",
            1,
            "--set=store.max_gb=0.0002",
            "--out",
            folder / "streamed",
        ),
        "plan": ("plan", *data, "--sample", 2),
        "eval": ("eval", head, "--from", finished, "--report", folder / "report.html"),
        "eval anew": ("eval", head, *data, "--limit", 3),
        "verify": ("verify", head, "--target", target, "--traffic", chat),
        "diagnose": ("diagnose", head, *data, "--limit", 4),
        "generate": (*prompt, "--temperature", 1, "--rule", "probabilistic"),
        "tree": (*prompt, "--prompt", "late order", "--tree", 4),
        "export": ("export", head, "--out", folder / "export", "--layout", "speculators"),
        "push": ("push", run / "head", "team/head", "--dry-run"),
        "ingest": ("ingest", chat, "--out", folder / "rows.jsonl"),
        "recipes": ("recipes",),
        "forget": ("forget", folder / "continued", "c0-1"),
    }
    cases |= block_commands(folder, target, finished, dspark) | mtp_commands(folder)
    cases |= {
        "refresh": ("refresh", run, "--traffic", more, "--epochs", 1),
        "deploy": ("deploy", head, "--server", url),
    }
    crowded = {"crowded": ("distill", *data, "--out", folder / "crowded"), "crowded eval": cases["eval"]}
    return {name: (0, case) for name, case in cases.items()} | {
        name: (1000, x) for name, x in crowded.items()
    }


@pytest.fixture(scope="module")
def dspark(long_run, tmp_path_factory):
    """A draft that is often right."""
    folder = tmp_path_factory.mktemp("dspark")
    eagle_train.train(from_run=long_run, out=folder, epochs=1, settings={"head.kind": "dspark"})
    return folder / "head"


@pytest.fixture(scope="module")
def outcomes(target, long_run, dspark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    (folder / "states").mkdir()
    with serving(Mock(target, folder / "states")) as server:
        cases = commands(folder, target, long_run, dspark, server.url)
        (folder / "commands.json").write_text(json.dumps(cases, default=str))
        command = (
            sys.executable,
            "-m",
            "tests.support.fake_cuda",
            folder / "commands.json",
            folder / "out.json",
        )
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    assert {arguments[0] for _, arguments in cases.values()} == set(typer.main.get_command(app).commands)
    return json.loads((folder / "out.json").read_text())


def test_the_device_notices_planted_faults(outcomes):
    mixed, indexed, numpy, download = outcomes["planted"]
    assert "both" in mixed and "both" in indexed and "numpy" in numpy and "download" in download


def test_no_command_mixes_devices_downloads_or_falls_back(outcomes):
    for name, outcome in outcomes.items():
        if name != "planted":
            assert (name, outcome["faults"]) == (name, []), outcome["stderr"]
            assert outcome["status"] == {"crowded": 2, "deploy": 1}.get(name, 0), (name, outcome["stderr"])
            assert "is off" not in outcome["stderr"]


def test_the_target_runs_and_is_lossless_there(outcomes):
    for name in "distill", "verify", "dspark verify", "mtp":
        assert outcomes[name]["result"]["runtime"]["status"] == "passed", name


@pytest.mark.parametrize("name", ["train", "mla", "distill", "eval", "eval anew", "diagnose", "refresh"])
def test_it_uses_the_fused_attention(outcomes, name):
    """The start-up check makes up to four calls."""
    assert outcomes[name]["counts"]["fused attention"] > 4


def test_so_does_a_block_draft(outcomes):
    """The start-up check makes six calls for training, and two for scoring."""
    checks = {"dflash": 8, "dspark": 8, "dspark mla": 6, "dspark continued": 6}
    for name, calls in (checks | {"dspark eval": 2, "dspark diagnose": 2}).items():
        assert outcomes[name]["counts"]["fused attention"] > calls, name


def test_scores_are_those_of_the_cpu_and_a_crowded_gpu_leaves_them_to_it(outcomes, long_run):
    expected = cli_json("eval", long_run / "head", "--from", long_run)
    assert outcomes["eval"]["result"]["rounds"] == pytest.approx(expected["rounds"], rel=0.02)
    crowded = outcomes["crowded eval"]
    assert crowded["result"]["rounds"] == expected["rounds"] and "scored on the CPU" in crowded["stderr"]


def test_so_are_a_block_drafts(outcomes, long_run, dspark):
    expected = cli_json("eval", dspark, "--from", long_run)
    assert expected["acceptance_length"] > 1.2
    assert outcomes["dspark eval"]["result"]["rounds"] == pytest.approx(expected["rounds"], rel=0.02)


def test_a_gpu_that_another_program_fills_is_refused_before_any_request(outcomes):
    stderr = outcomes["crowded"]["stderr"]
    assert "such as a vLLM server" in stderr and "Regenerating" not in stderr


def test_logits_are_made_on_the_gpu_and_not_rounded(outcomes):
    """Logged replies come without a normaliser, so each sample needs a pass over the whole vocabulary."""
    streamed = outcomes["streamed"]
    assert streamed["counts"]["float32 logits"] > streamed["result"]["data"]["streamed"] > 0
