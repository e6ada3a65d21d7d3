"""Runs of DFlash and DSpark: from a run of another kind, from a draft to continue, and to the Hub's card."""

import json
import logging
import shlex

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import eagle_train
from eagle_train.errors import InputError
from eagle_train.run.folder import StoredRun
from eagle_train.teacher.embedded import EmbeddedTeacher
from tests.support import tiny
from tests.support.block_folders import block_outputs, config_of, saved
from tests.support.runs import SMALL, codes, last_checkpoint, refused

OF_EAGLE3 = {
    "head.layers": 3,
    "head.fc_norm": False,
    "head.attention": "mla",
    "head.sliding_window": 16,
    "train.unroll": 2,
}
QUICK = {"train.epochs": 1, "train.eval_every": 1000}


@pytest.fixture
def no_target(monkeypatch):
    monkeypatch.setattr(EmbeddedTeacher, "__init__", lambda *_: pytest.fail("The target was asked."))


@pytest.fixture(scope="module")
def dspark(run, tmp_path_factory):
    """On a vocabulary that lacks much of the replies."""
    folder = tmp_path_factory.mktemp("dspark")
    settings = {"head.kind": "dspark", "head.draft_vocab_size": 100, "head.markov_rank": 16}
    eagle_train.distill(from_run=run, out=folder, settings=QUICK | settings)
    return folder


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_an_eagle3_run_passes_on_its_states_but_not_its_head(run, tmp_path, no_target, caplog, kind):
    caplog.set_level(logging.INFO, "eagle_train")
    eagle_train.train(
        from_run=run, out=tmp_path / "eagle3", epochs=0, settings=OF_EAGLE3 | {"head.draft_vocab_size": 100}
    )
    eagle_train.train(
        from_run=tmp_path / "eagle3", out=tmp_path / "new", settings=QUICK | {"head": {"kind": kind}}
    )
    config = config_of(tmp_path / "new/head")
    assert kind in config["architectures"][0].lower() and config["model_type"] == "qwen3"
    assert (config["num_hidden_layers"], config["sliding_window"], config["draft_vocab_size"]) == (
        2,
        None,
        100,
    )
    assert all(key in caplog.text.partition("does not pass on")[2] for key in OF_EAGLE3)


def test_a_continued_run_passes_on_its_kind_or_else_only_its_layers(target, traffic, tmp_path, request):
    old = saved(tmp_path / "old", target, "dflash", aux_layers=(1, 3))
    eagle_train.train(
        target=target, traffic=traffic, init=old, out=tmp_path / "first", epochs=0, settings=SMALL
    )
    request.getfixturevalue("no_target")
    for name, settings in {
        "DFlash": {},
        "Eagle3": {"head.kind": "eagle3"},
        "DSpark": {"head.kind": "dspark"},
    }.items():
        eagle_train.train(from_run=tmp_path / "first", out=tmp_path / name, settings=settings)
        config = config_of(tmp_path / name / "head")
        assert name in config["architectures"][0] and config["eagle_aux_hidden_state_layer_ids"] == [1, 3]


def test_other_layers_are_captured_again_and_the_last_comes_before_the_norm(run, target, tmp_path):
    settings = QUICK | {"head.kind": "dflash", "head.aux_layers": [3, 8], "head.draft_vocab_size": "full"}
    report = eagle_train.distill(from_run=run, out=tmp_path, settings=settings)
    checked = eagle_train.verify(tmp_path / "head", target=target)
    assert (checked["runtime"]["status"], checked["findings"]) == ("passed", [])
    assert json.loads(shlex.split(report["serve_command"])[-1])["method"] == "dflash"
    stored, model = StoredRun(tmp_path), tiny.load(target)
    sample = stored.store.read(stored.index[0].key)
    state = torch.cat(sample.aux_rows(0, len(sample.tokens))).float()[:, 64:]
    final = tiny.plain_states(model, sample.tokens[:-1].tolist(), [1])[1]
    torch.testing.assert_close(model.model.norm(state), final, atol=0.03, rtol=0.02)
    assert (state - final).norm() > final.norm()


@pytest.mark.parametrize(("layout", "attention"), [("flat", None), ("speculators", None), ("flat", "mla")])
def test_continuing_starts_from_the_same_drafts_and_leaves_the_targets_output_layer_alone(
    run, target, tmp_path, no_target, layout, attention
):
    old = saved(tmp_path / "old", target, "dspark", layout, attention=attention)
    eagle_train.train(from_run=run, init=old, out=tmp_path / "same", epochs=0)
    assert block_outputs(tmp_path / "same/head", target).equal(block_outputs(old, target))
    eagle_train.train(from_run=run, init=old, out=tmp_path / "new", settings=QUICK)
    trained = last_checkpoint(tmp_path / "new")
    assert "weight/fc.weight" in trained and "weight/lm_head.weight" not in trained
    assert (
        load_file(tmp_path / "new/head/model.safetensors").keys()
        == load_file(old / "model.safetensors").keys()
    )


def test_an_output_layer_is_trained_only_on_request_and_where_vllm_reads_it(run, target, tmp_path):
    settings = QUICK | {"head.kind": "dspark", "head.draft_vocab_size": "full", "train.freeze_output": False}
    report = eagle_train.distill(from_run=run, out=tmp_path / "own", settings=settings)
    assert "lm_head.weight" in load_file(tmp_path / "own/head/model.safetensors")
    assert any(
        "output layer that is not the target's" in finding["message"] for finding in report["findings"]
    )
    with pytest.raises(InputError, match="the target's output layer"):
        eagle_train.plan(target=target, settings=settings | {"head.attention": "mla"})


def test_a_draft_that_training_would_harm_is_kept(dspark, target, tmp_path):
    settings = {"train.learning_rate": 3.0, "head.grow_vocab": False}
    report = eagle_train.distill(
        from_run=dspark, init=dspark / "head", out=tmp_path, epochs=1, settings=settings
    )
    assert "no_gain" in codes(report)
    assert block_outputs(tmp_path / "head", target).equal(block_outputs(dspark / "head", target))


def test_the_markov_head_grows_with_the_vocabulary(dspark, target, tmp_path):
    eagle_train.train(from_run=dspark, init=dspark / "head", out=tmp_path, epochs=0)
    facts, ids = (
        StoredRun(tmp_path).start()["old_head"],
        load_file(dspark / "head/model.safetensors")["t2d"].nonzero(),
    )
    grown = block_outputs(tmp_path / "head", target)
    assert (
        grown.shape[-1] == tiny.VOCAB + 1 and facts["validation_after_growth"] >= 0.99 * facts["validation"]
    )
    torch.testing.assert_close(grown[..., [*ids.flatten(), -1]], block_outputs(dspark / "head", target))


def test_a_mask_embedding_is_trained_restored_and_pushed(run, target, tmp_path):
    old, file = (
        saved(tmp_path / "old", target, "dflash", own_mask=True),
        tmp_path / "new/head/mask_embedding.pt",
    )
    eagle_train.distill(from_run=run, init=old, out=tmp_path / "new", settings=QUICK)
    assert not last_checkpoint(tmp_path / "new")["weight/mask_embedding"].equal(
        torch.load(old / file.name)["embedding"]
    )
    exported = file.read_bytes()
    file.write_bytes(exported[:-9])
    eagle_train.distill(from_run=run, init=old, out=tmp_path / "new", settings=QUICK)
    assert file.read_bytes() == exported
    assert file.name in eagle_train.push(file.parent, "owner/name", dry_run=True)["files"]


def test_the_card_names_the_kind_and_what_sglang_lacks(dspark):
    card = ModelCard(eagle_train.push(dspark / "head", "owner/name", dry_run=True)["card"])
    assert "dspark" in card.data.tags and "sglang" not in card.data.tags
    assert all(part in card.text for part in ("# DSpark draft head", "| 7 |", "SGLang cannot load a reduced"))
    assert "eagle3" not in (card.content + (dspark / "report.html").read_text()).lower().replace("-", "")


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_kind_that_contradicts_the_draft_to_continue_is_refused(dspark, target, kind):
    told = refused("plan", "--target", target, "--init", dspark / "head", "--set", f"head.kind={kind}")
    assert f"head.kind is {kind}, and the head to continue is a DSpark head" in told


def test_a_kind_that_is_not_listed_is_refused(target):
    assert "head.kind cannot be 'medusa'" in refused("plan", "--target", target, "--set", "head.kind=medusa")
