"""Where scarce traffic quotes its context, the target also reads made-up replies that do."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch

import eagle_train
from eagle_train.recipe.model import Recipe
from eagle_train.records import Sample
from eagle_train.run import copying, splits
from eagle_train.run.folder import StoredRun
from eagle_train.store.keys import as_text
from eagle_train.target.model import CachedSequence
from eagle_train.training.defaults import enough_tokens, made_up
from tests.support import tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import cli
from tests.support.synthetic import SPEC

LIMIT = 48


@pytest.fixture(scope="module")
def options(target, traffic):
    return {"target": target, "traffic": traffic, "max_tokens": LIMIT}


@pytest.fixture(scope="module")
def quoting(options, tmp_path_factory):
    """At the defaults. The tiny target repeats itself, which counts as quoting."""
    folder = tmp_path_factory.mktemp("quoting")
    eagle_train.capture(out=folder, **options)
    return folder


def tasks(folder):
    """Each one's sample, after its parent's."""
    run = StoredRun(folder)
    keys = run.index.keys[run.index.is_task]
    pairs = zip(as_text(run.index.own.keys[run.index.parents(keys)]), as_text(keys), strict=True)
    return [(run.journal.read(parent), run.journal.read(key)) for parent, key in pairs]


def assert_true_tasks(folder, model):
    run, found = StoredRun(folder), tasks(folder)
    assert len({tuple(task.reply) for _, task in found}) == len(found) > 10
    for parent, task in found:
        assert (
            task.prompt[: len(parent.prompt)] == parent.prompt
            and len(task.tokens) == len(parent.prompt) + LIMIT
        )
        assert set(task.tokens) <= set(parent.tokens) and not set(task.reply) & set(tiny.STOP_IDS)
        context = [token for token in task.prompt if token not in tiny.STOP_IDS]
        assert any(context[at : at + 8] == task.reply[:8] for at in range(len(context)))
    for _, task in found[::4]:
        aux, _, logits = tiny.plain_states(model, task.tokens[:-1], [2, 4, 5])
        stored = run.store.read(task.key)
        torch.testing.assert_close(torch.cat(stored.aux).float(), aux, rtol=2**-7, atol=1e-3)
        torch.testing.assert_close(
            stored.log_norm, logits[len(task.prompt) - 1 :].logsumexp(-1), rtol=0, atol=1e-2
        )


def test_a_task_quotes_only_its_own_conversation_and_has_the_targets_states(quoting, target):
    assert_true_tasks(quoting, tiny.load(target))
    assert {task.key for _, task in tasks(quoting)} <= set(splits.keys(StoredRun(quoting), "train"))


def test_so_has_one_from_a_server(options, target, tmp_path):
    (tmp_path / "states").mkdir()
    settings = {"train.copying": 2, "train.branches": 0}
    with serving(Mock(target, tmp_path / "states")) as server:
        data = eagle_train.capture(
            out=tmp_path / "run", server=server.url, settings=settings, limit=24, **options
        )["data"]
    assert data["branches"] == data["copying_tasks"]
    assert_true_tasks(tmp_path / "run", tiny.load(target))


def test_quoting_is_what_a_scan_finds():
    chance = random.Random(0)
    outcomes = set()
    for _ in range(200):
        tokens = chance.choices(range(chance.choice([2, 3, 9])), k=chance.randint(2, 120))
        prompt = chance.randrange(1, len(tokens))
        copied = sum(
            any(tokens[at - 5 : at + 1] == tokens[other - 5 : other + 1] for other in range(5, at))
            for at in range(max(prompt, 5), len(tokens))
        )
        outcomes.add(expected := copied >= 0.1 * (len(tokens) - prompt))
        assert copying.quotes([(tokens, prompt)]) == expected
    assert outcomes == {True, False}


def test_they_come_whole_or_not_at_all_and_one_key_caps_both_sorts():
    def shares(own, quotes=True, room=1e9, **train):
        return made_up(
            Recipe().changed(train=train), SPEC, own * enough_tokens(SPEC), quotes=quotes, room=room
        )

    assert shares(1 / 30) == pytest.approx((2, 5)) and shares(1 / 30, quotes=False) == (3, 0)
    assert shares(1e-4) == (2, 25) and shares(1) == (0, 0) and shares(0.99).tasks > 0
    assert shares(1 / 30, branches=7) == pytest.approx((2, 5)) and shares(1 / 30, branches=6) == (6, 0)
    assert shares(1 / 30, branches=0) == shares(1 / 30, epochs=3) == (0, 0)
    assert shares(1 / 30, room=2.5) == (2.5, 0) and shares(1 / 30, copying=0) == (3, 0)


def test_traffic_that_does_not_quote_has_none(options, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "LEAST_COPIED", 1.1)
    data = eagle_train.capture(out=tmp_path, limit=12, **options)["data"]
    assert data["copying_tasks"] == 0 < data["branches"]


@pytest.mark.parametrize("limit", [23, 24])
def test_replies_that_are_kept_too_short_have_none(options, tmp_path, limit):
    options = options | {"limit": 12, "max_tokens": limit}
    estimates = eagle_train.plan(**options)["estimates"]
    assert bool(eagle_train.capture(out=tmp_path, **options)["data"]["copying_tasks"]) is (limit == 24)
    assert (estimates["branch_tokens"] > 3 * estimates["reply_tokens"]) is (limit == 24)


def test_nor_has_a_target_whose_prefill_gives_no_predictions(options, target, tmp_path):
    (tmp_path / "states").mkdir()
    with serving(Mock(target, tmp_path / "states", layers=(2, 4, 5))) as server:
        data = eagle_train.capture(out=tmp_path / "run", server=server.url, limit=12, **options)["data"]
    assert data["copying_tasks"] == 0 < data["branches"]


@pytest.mark.parametrize(("prompt", "least", "most"), [(8192, 80, 80), (8193, 4, 20)])
def test_most_take_only_the_start_of_a_huge_prompt(prompt, least, most):
    run = SimpleNamespace(recipe=Recipe(), target=SimpleNamespace(context=2**17, stop_ids=(0,)))
    parent = Sample("", list(range(1, prompt + 1)), [5] * 60)
    made = list(copying.tasks_of(run, parent, [f"{at:08x}" for at in range(80)]))
    assert all(task.prompt[:-48] in (parent.prompt, parent.prompt[:8192]) for task in made)
    assert least <= sum(len(task.prompt) - 48 == prompt for task in made) <= most
    assert all(set(task.reply) <= set(task.prompt) for task in made)


@pytest.mark.parametrize("huge", [100, 8192])
def test_a_huge_prompt_is_not_prefilled_again_for_each_whole_task(target, tmp_path, monkeypatch, huge):
    monkeypatch.setattr(copying, "HUGE_PROMPT", huge)
    fed, feed = [], CachedSequence.feed
    monkeypatch.setattr(
        CachedSequence, "feed", lambda self, ids, **more: fed.append(len(ids)) or feed(self, ids, **more)
    )
    rows = ({"messages": [{"role": "user", "content": f"{at} " + "bike " * 80}]} for at in range(5))
    traffic, settings = (
        tiny.write_traffic(tmp_path / "chat.jsonl", rows),
        {"train.copying": 100, "train.branches": 0},
    )
    eagle_train.capture(
        target=target, traffic=traffic, out=tmp_path / "run", max_tokens=24, settings=settings
    )
    whole = [parent.key for parent, task in tasks(tmp_path / "run") if len(task.prompt) > len(parent.prompt)]
    assert len(whole) > 15 and sum(count > 200 for count in fed) == 5 + len(set(whole))


def test_replies_that_may_not_branch_do_not_reduce_the_tasks(quoting, options, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "LEAST_COPIED", 0)  # The few that may branch happen to quote less.
    forced = {"response_format": {"type": "json_object"}}
    rows = [row | forced if at % 4 else row for at, row in enumerate(tiny.conversations(60))]
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", rows)
    eagle_train.capture(out=tmp_path / "run", **options | {"traffic": traffic})
    assert len(tasks(tmp_path / "run")) == pytest.approx(len(tasks(quoting)), abs=1)


def test_plan_bounds_them(quoting, options):
    run = StoredRun(quoting)
    assert (
        run.holdings.reply_tokens[run.index.is_branch].sum()
        <= eagle_train.plan(**options)["estimates"]["branch_tokens"]
    )


def test_from_trains_on_them_without_the_target_and_forget_erases_them(quoting, tmp_path, monkeypatch):
    monkeypatch.setattr("eagle_train.stages.data.open_teacher", None)
    said = cli("train", "--from", quoting, "--out", tmp_path / "next", "--epochs", 1).stdout
    assert f"{len(tasks(quoting))} are copying tasks" in said
    folder, (parent, task) = shutil.copytree(quoting, tmp_path / "run"), tasks(quoting)[0]
    eagle_train.forget(folder, StoredRun(folder).index.find(parent.key).conversation)
    run = StoredRun(folder)
    assert task.key not in run.journal and task.key not in run.store and len(tasks(folder)) > 10


def test_a_run_that_stops_before_they_are_read_goes_on_to_the_same_ones(
    quoting, options, tmp_path, monkeypatch
):
    def stopping(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("eagle_train.teacher.embedded.EmbeddedTeacher.capture", stopping)
        eagle_train.capture(out=tmp_path, **options)
    eagle_train.capture(out=tmp_path, **options)
    assert tasks(tmp_path) == tasks(quoting) and StoredRun(tmp_path).holdings.captured.all()
