"""The real Hub client, against a local stand-in for the Hub."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard, constants

import eagle_train
from tests.support.heads import edited, without
from tests.support.mock_hub import TOKEN, Repo, serving_hub
from tests.support.runs import cli, cli_json, refused

FILES = ["README.md", "config.json", "model.safetensors"]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub() as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        hub.repos["acme/base"] = Repo(private=False, card={"license": "mit"})
        yield hub


def test_push_download_verify(hub, run, target, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "head/notes.txt").write_text("not the head's own")
    settings = (
        "--set=hub.base_model=acme/base",
        "--set=server.args=[--api-key, hush, -tp, '2']",
    )
    result = cli_json("push", copy / "head", "acme/head", *settings)
    repo, report = hub.repos["acme/head"], json.loads((run / "report.json").read_text())
    assert repo.private and result["private"] and len(repo.trees) == 2 and list(repo.files()) == FILES
    assert repo.files()["model.safetensors"] == (run / "head/model.safetensors").read_bytes()

    card = ModelCard(repo.files()["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("acme/base", "mit") and "eagle3" in card.data.tags
    for part in (
        f"**{report['acceptance_length']:.2f}**",
        "rope_theta",
        "512 tokens",
        "vllm serve acme/base",
        "--tp-size 2",
    ):
        assert part in card.text
    uploaded = b"".join(repo.files().values())
    assert all(word.encode() not in uploaded for word in (str(tmp_path.parent), "hush", "brief and kind"))

    first = repo.branches["main"]
    repo.commit("main", repo.files() | {"model.safetensors": b"damaged"})
    assert cli_json("verify", f"acme/head@{first}", "--target", target)["runtime"]["status"] == "passed"
    assert "Cannot read" in refused("verify", "acme/head", "--target", target)
    assert "no revision" in refused("verify", "acme/head@absent", "--target", target)


def test_a_target_with_an_mtp_layer_is_not_replaced_and_an_exported_layer_is(hub, mtp_target, mtp_run):
    hub.repos["acme/head"] = repo = Repo()
    repo.commit(
        "main",
        {"model.safetensors": b"whole", "config.json": (mtp_target("glm4_moe") / "config.json").read_bytes()},
    )
    assert "holds a model that is not" in refused("push", mtp_run / "head", "acme/head") and not hub.writes
    repo.commit("main", repo.files() | {"config.json": (mtp_run / "head/config.json").read_bytes()})
    eagle_train.push(mtp_run / "head", "acme/head")
    assert eagle_train.verify("acme/head", target=mtp_target("glm4_moe"))["runtime"]["status"] == "passed"


def test_a_branch_and_an_earlier_heads_files(hub, run):
    hub.repos["acme/head"] = repo = Repo()
    repo.commit(
        "main", {"pytorch_model.bin": b"old", "LICENSE": b"ours", "config.json": b'{"model_type": "llama"}'}
    )
    assert (
        "not an EAGLE-3, DFlash, DSpark or MTP head" in refused("push", run / "head", "acme/head")
        and not hub.writes
    )
    repo.commit("main", repo.files() | {"config.json": (run / "head/config.json").read_bytes()})
    result = eagle_train.push(run / "head", "acme/head@next")
    assert set(repo.files("next")) == {*FILES, "LICENSE"} and result["removed"] == ["pytorch_model.bin"]
    assert "pytorch_model.bin" in repo.files() and '"revision": "next"' in result["card"]


def test_public_only_when_the_user_says_so(hub, run):
    assert (
        not cli_json("push", run / "head", "acme/head", "--public")["private"]
        and not hub.repos["acme/head"].private
    )
    hub.writes.clear()
    assert "acme/head is public" in refused("push", run / "head", "acme/head") and not hub.writes


def test_a_dry_run_needs_no_token_and_sends_nothing(hub, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "# EAGLE-3 draft head" in (out := cli("push", run / "head", "acme/head", "--dry-run").stdout)
    assert "dry run" in out and not hub.writes


def test_a_head_that_fails_verify_is_not_pushed(hub, run, tmp_path):
    result = cli("push", edited(run / "head", tmp_path / "broken", {}, without("fc.weight")), "acme/head")
    assert (
        result.exit_code == 1
        and "fails `verify`" in result.stderr
        and "fc.weight" in result.stderr
        and not hub.writes
    )


def test_distill_pushes_when_the_recipe_asks_and_checks_the_token_first(hub, run, tmp_path, monkeypatch):
    command = "distill", "--from", run, "--out", tmp_path / "run", "--epochs", 1, "--set=hub.repo=acme/head"
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        assert "no Hub token" in refused(*command) and not (tmp_path / "run").exists()
    assert cli_json(*command)["hub"]["private"] and list(hub.repos["acme/head"].files()) == FILES
    assert "hub" not in cli_json(
        "distill", "--from", tmp_path / "run", "--out", tmp_path / "other", "--epochs", 0
    )


def test_each_refusal_has_its_own_message(hub, run, monkeypatch):
    assert "may not write to others/head" in refused("push", run / "head", "others/head")
    assert "not a Hub repository" in refused("push", run / "head", "no owner")
    hub.repos["acme/base"].gated = True
    assert "acme/base is gated" in refused("push", run / "head", "acme/head", "--target", "acme/base")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "does not accept the token" in refused("push", run / "head", "acme/head")


def test_a_dropped_connection_leaves_no_commit_and_the_same_command_finishes(hub, run):
    hub.drop = "/commit/"
    result = cli("push", run / "head", "acme/head")
    assert (
        result.exit_code == 1
        and "connection to the Hub failed" in result.stderr
        and not hub.repos["acme/head"].files()
    )
    hub.drop = None
    assert (
        cli("push", run / "head", "acme/head").exit_code == 0
        and list(hub.repos["acme/head"].files()) == FILES
    )
