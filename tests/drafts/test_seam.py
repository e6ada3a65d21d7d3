"""A kind that the package has never heard of goes through every command, by one line in the table."""

import json
import shlex

import pytest
import torch

import eagle_train
from eagle_train.drafts.kinds import KINDS
from eagle_train.run.folder import StoredRun
from tests.support import tiny
from tests.support.block_kind import Block
from tests.support.runs import codes, refused

SETTINGS = {
    "head.kind": "mtp",
    "head.draft_vocab_size": 100,
    "train.state_loss": 0,
    "train.eval_every": 1000,
    "train.batch_tokens": 256,
}


@pytest.fixture(scope="module", autouse=True)
def listed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(KINDS, "mtp", Block())
        yield


@pytest.fixture(scope="module")
def block(listed, target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("block")
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(200))
    eagle_train.distill(target=target, traffic=traffic, out=folder / "run", max_tokens=24, settings=SETTINGS)
    return folder / "run"


def test_it_is_trained_reported_and_published_under_its_own_name(block):
    report = json.loads((block / "report.json").read_text())
    assert report["acceptance_length"] > 1.15 and report["runtime"]["status"] == "passed"
    assert json.loads(shlex.split(report["serve_command"])[-1])["method"] == "mtp"
    assert report["draft_vocab_size"] == tiny.VOCAB and "EAGLE-3" not in (block / "report.html").read_text()
    card = eagle_train.push(block / "head", "owner/name", dry_run=True)["card"]
    assert "# Block draft head" in card and "eagle3" not in card.lower().replace("-", "")


def test_it_gets_the_final_state_before_the_norm_on_every_row(block, target):
    run, model = StoredRun(block), tiny.load(target)
    sample = run.store.read(run.index[0].key)
    state = torch.cat(sample.aux_rows(0, len(sample.tokens))).float()
    final = tiny.plain_states(model, sample.tokens[:-1].tolist(), [1])[1]
    torch.testing.assert_close(model.model.norm(state), final, atol=0.03, rtol=0.02)
    assert (state - final).norm() > final.norm()


def test_each_k_is_scored_as_the_runtime_drafts_it(block, target, tmp_path):
    words = [f"{word} now" for word in tiny.WORDS]
    traffic = tiny.write_traffic(
        tmp_path / "t.jsonl", [{"messages": [{"role": "user", "content": w}]} for w in words]
    )
    options = {"target": target, "max_tokens": 24}
    by_k = eagle_train.evaluate(block / "head", traffic=traffic, report=tmp_path / "r.html", **options)[
        "by_k"
    ]
    for k in 1, 3:
        drafted = eagle_train.generate(block / "head", prompt=words, k=k, **options)
        assert by_k[k - 1]["acceptance_length"] == drafted["acceptance_length"] > 1


def test_it_is_planned_verified_diagnosed_and_continued(block, target, traffic, tmp_path):
    plan = eagle_train.plan(target=target, settings=SETTINGS)
    assert '"eagle_aux_hidden_state_layer_ids": [8]' in plan["extraction_command"]
    assert eagle_train.verify(block / "head", target=target)["ok"]
    assert not codes(eagle_train.diagnose(block / "head", target=target, traffic=traffic, limit=8), "error")
    eagle_train.train(from_run=block, init=block / "head", out=tmp_path, epochs=1)
    assert json.loads((tmp_path / "head/config.json").read_text())["model_type"] == "mtp"


def test_a_kind_that_is_not_listed_is_refused(target):
    assert "head.kind cannot be 'medusa'" in refused("plan", "--target", target, "--set", "head.kind=medusa")
