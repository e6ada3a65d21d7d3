"""Requests are answered as the server answered them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.records import Sampling
from eagle_train.target.sampling import server_defaults
from tests.support import tiny
from tests.support.runs import SMALL, cli, codes, own_replies_of


@pytest.fixture
def plain(target, tmp_path):
    """A target whose generation config says nothing of sampling, as SmolLM2's does."""
    folder = shutil.copytree(target, tmp_path / "target")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.STOP_IDS}))
    return folder


@pytest.mark.parametrize(
    ("config", "args", "expected"),
    [
        ({}, [], Sampling(1.0)),
        ({"do_sample": False}, [], Sampling(1.0)),
        ({"do_sample": False, "temperature": 0.6, "top_k": 20}, [], Sampling(0.6, top_k=20)),
        ({"temperature": None, "max_new_tokens": 9}, [], Sampling(1.0, max_tokens=9)),
        ({"temperature": 0.6, "top_p": 0.9}, ["--generation-config", "vllm"], Sampling(1.0)),
        (
            {"temperature": 0.6, "top_p": 0.9},
            ['--override_generation_config={"temperature": 0}'],
            Sampling(0, 0.9),
        ),
        ({}, ["--override-generation-config.temperature", "0.3", "-tp", "2"], Sampling(0.3)),
    ],
)
def test_the_servers_defaults(config, args, expected):
    assert server_defaults(config, args) == expected


def test_a_default_that_is_no_number_is_refused():
    with pytest.raises(eagle_train.InputError, match="top_p is not a number"):
        server_defaults({"top_p": "0.9"})


def test_the_mix_is_printed_first_and_reported(plain, tmp_path):
    rows = [row | ({"temperature": 0} if at < 10 else {}) for at, row in enumerate(tiny.conversations(30))]
    traffic, out = tiny.write_traffic(tmp_path / "chat.jsonl", rows), tmp_path / "run"
    result = cli(
        "distill", "--target", plain, "--traffic", traffic, "--out", out, "--max-tokens", 8, "--json"
    )
    report = json.loads(result.stdout)
    assert report["sampling"] == {"0.0": 10, "1.0": 20} and "sampling_mismatch" not in codes(report)
    assert result.stderr.index("10 at temperature 0.0, 20 at temperature 1.0") < result.stderr.index(
        "Regenerating"
    )
    assert "20 at 1.0" in (out / "report.html").read_text()
    model = tiny.load(plain)
    greedy = [row["reply"] == tiny.greedy(model, row["prompt"], 8) for row in own_replies_of(out)]
    assert sum(greedy) == 10


def test_a_run_keeps_the_defaults_with_which_it_began(plain, traffic, tmp_path):
    options = {"target": plain, "traffic": traffic, "out": tmp_path / "run"}
    hot = {"server.args": ["--override-generation-config", '{"temperature": 1.5}']}
    eagle_train.regenerate(limit=10, settings=SMALL | hot, **options)
    report = eagle_train.distill(settings=SMALL, **options)
    assert report["sampling"] == {"1.5": 60} and "sampling_mismatch" in codes(report)


def test_diagnose_blames_sampling_and_not_the_head(plain, traffic, tmp_path):
    """Each token gets three twins, so the target's top token is easy to learn, and a quarter of samples take it."""
    weights, ids = load_file(plain / "model.safetensors"), torch.arange(tiny.VOCAB)
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][ids - ids % 4]
    weights["lm_head.weight"] = weights["lm_head.weight"][ids - ids % 4] * (20 - 1e-4 * (ids % 4))[:, None]
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    own = tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(250, seed=1))
    settings = {"train.eval_every": 1000, "train.batch_tokens": 256}
    head = eagle_train.train(
        target=plain, traffic=own, out=tmp_path / "run", max_tokens=40, settings=settings
    )["head"]
    result = eagle_train.diagnose(head, target=plain, traffic=traffic, limit=12, max_tokens=24)
    assert result["acceptance_length"] < 1.4 and codes(result) == ["sampling"], result["findings"]


def test_a_generation_config_that_only_the_server_has_stops_nothing(run, tmp_path):
    settings = {"server.args": ["--generation-config", str(tmp_path)]}
    assert "not_run" in codes(eagle_train.evaluate(run / "head", from_run=run, settings=settings))
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.4}')
    assert server_defaults({}, settings["server.args"]) == Sampling(0.4)
