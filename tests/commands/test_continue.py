"""`--init`."""

import json

import pytest
import torch
from safetensors.torch import load_file

import eagle_train
from eagle_train.drafts.vocabulary import grown_output_layer
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import tiny
from tests.support.heads import edited, head_logits
from tests.support.runs import codes, refused


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def continued(run, head, out, **settings):
    return eagle_train.distill(from_run=run, init=head, out=out, settings=settings)


def test_zero_steps_give_the_same_logits_and_map(run, long_run, target, tmp_path):
    def in_float32(tensors):
        return {
            name: value.float() * 1.001 if value.is_floating_point() else value
            for name, value in tensors.items()
        }

    old = edited(long_run / "head", tmp_path / "old", {"rope_parameters": {"rope_theta": 777.0}}, in_float32)
    report = continued(run, old, tmp_path / "new", **{"train.epochs": 0, "head.grow_vocab": False})
    new = tmp_path / "new/head"
    assert head_logits(new, target).equal(head_logits(old, target))
    assert load_file(new / "model.safetensors")["d2t"].equal(load_file(old / "model.safetensors")["d2t"])
    assert config_of(new)["rope_parameters"]["rope_theta"] == 777 and "rope_mismatch" in codes(report)
    assert report["training"]["old_head"]["test"] == report["acceptance_length"]


def test_the_vocabulary_grows_by_default_and_old_tokens_keep_their_logits(long_run, target, tmp_path):
    def only_even_rows(tensors):
        ids = (tensors["d2t"] + torch.arange(200))[::2]
        return tensors | {
            "lm_head.weight": tensors["lm_head.weight"][::2].clone(),
            "d2t": ids - torch.arange(100),
        }

    old = edited(long_run / "head", tmp_path / "old", {"draft_vocab_size": 100}, only_even_rows)
    report = continued(long_run, old, tmp_path / "new", **{"train.epochs": 0})
    facts, old_ids = (
        report["training"]["old_head"],
        load_file(old / "model.safetensors")["d2t"] + torch.arange(100),
    )
    assert facts["vocab_coverage"] < 0.98 and report["draft_vocab_size"] == tiny.VOCAB
    torch.testing.assert_close(
        head_logits(tmp_path / "new/head", target)[..., old_ids], head_logits(old, target)
    )
    assert facts["validation_after_growth"] > facts["validation"]


def test_new_rows_are_fitted_to_the_heads_own_basis(target):
    tensors, generator = read_tensors(read_target(target)), torch.Generator().manual_seed(0)
    theirs = 7 * tensors.lm_head @ torch.randn(64, 48, generator=generator) + torch.randn(
        48, generator=generator
    )
    old_ids = torch.randperm(tiny.VOCAB, generator=generator)[:200]
    rows = grown_output_layer(theirs[old_ids], old_ids, torch.arange(tiny.VOCAB), tensors, 1.0)
    assert rows[old_ids].equal(theirs[old_ids]) and (rows - theirs).norm() < 0.01 * theirs.norm()


def test_a_head_moves_onto_the_targets_rope_and_context(run, long_run, tmp_path):
    old = edited(
        long_run / "head",
        tmp_path / "old",
        {"rope_parameters": {"rope_theta": 2.0}, "max_position_embeddings": 64},
    )
    report = continued(
        run, old, tmp_path / "new", **{"train.epochs": 0, "head.rope": "target", "head.grow_vocab": False}
    )
    assert config_of(tmp_path / "new/head") == config_of(long_run / "head")
    facts = report["training"]["old_head"]
    assert facts["validation_after_move"] != facts["validation"] and "context_too_short" not in codes(report)


def test_a_head_that_gains_is_replaced_and_one_that_does_not_is_kept(run, long_run, tmp_path):
    better = continued(long_run, run / "head", tmp_path / "better", **{"train.epochs": 1})
    assert better["acceptance_length"] > better["training"]["old_head"]["test"] and "no_gain" not in codes(
        better
    )

    worse = continued(run, long_run / "head", tmp_path / "worse", **{"train.learning_rate": 3.0})
    assert worse["training"]["kept_old_head"] and "no_gain" in codes(worse)
    torch.testing.assert_close(
        *(load_file(folder / "head/model.safetensors") for folder in (long_run, tmp_path / "worse"))
    )


def test_replay_is_mixed_in_at_its_ratio_and_reported_apart(long_run, traffic, tmp_path):
    settings = {"train.replay_ratio": 0.5, "train.epochs": 1}
    report = eagle_train.distill(
        from_run=long_run,
        init=long_run / "head",
        traffic=traffic,
        replay=long_run.parent / "chat.jsonl",
        out=tmp_path,
        settings=settings,
    )
    run = StoredRun(tmp_path)
    tokens = {True: 0, False: 0}
    for item in splits.training_examples(run, run.recipe.train):
        tokens[run.index.find(item.key).conversation.startswith("c1-")] += item.supervised * item.weight
    assert tokens[True] == pytest.approx(0.5 * tokens[False])
    assert (
        report["training"]["old_head"]["replay_test"]
        == json.loads((long_run / "report.json").read_text())["acceptance_length"]
    )
    assert report["replay_acceptance_length"] > 1


def test_a_continued_head_keeps_its_shape(run, long_run, tmp_path):
    arguments = "distill", "--from", run, "--init", long_run / "head", "--out", tmp_path / "out", "--set"
    assert "the head to continue has 200" in refused(*arguments, "head.draft_vocab_size=100")
    assert "head.attention" in refused(*arguments, "head.attention=mla")
