"""On scarce traffic, the target also writes branches of its replies."""

import json
import shutil
from collections import namedtuple
from contextlib import contextmanager
from itertools import islice

import pytest
import torch

import eagle_train
from eagle_train.records import Skip
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.run.index import branch_position
from eagle_train.stages import data as data_stage
from eagle_train.store import shards as shard_files
from eagle_train.store import upkeep
from eagle_train.store.features import FeatureStore
from eagle_train.store.keys import as_text
from eagle_train.teacher import choose
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.training.loop import Trainer
from tests.support import refreshing, tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import assert_similar_training, cli, last_checkpoint, shards
from tests.support.stores import copies_in, zero_second_half

LIMIT = 40
GENTLE = {"train.fitted_start": False, "train.learning_rate": 0.002}


@pytest.fixture(scope="module")
def options(target, traffic):
    return {"target": target, "traffic": traffic, "max_tokens": LIMIT}


@pytest.fixture(scope="module")
def branched(options, tmp_path_factory):
    """At the defaults."""
    folder = tmp_path_factory.mktemp("branched")
    return folder, eagle_train.distill(out=folder, **options)


@pytest.fixture
def copy(branched, tmp_path):
    return shutil.copytree(branched[0], tmp_path / "run")


def families(folder):
    """Each branch's sample, after its parent's."""
    run = StoredRun(folder)
    keys = run.index.keys[run.index.is_branch & ~run.index.is_task]
    pairs = zip(as_text(run.index.own.keys[run.index.parents(keys)]), as_text(keys), strict=True)
    return [(run.journal.read(parent), run.journal.read(key)) for parent, key in pairs]


def trained_reply_tokens(folder):
    run = StoredRun(folder)
    return sum(len(run.journal.read(each.key).reply) for each in run.index.own if each.split == "train")


def assert_true_branches(folder, model):
    run, found = StoredRun(folder), families(folder)
    assert len(found) > 20
    for parent, branch in found[::4]:
        *before, token = branch.prompt
        assert len(parent.prompt) <= len(before) and before == parent.tokens[: len(before)]
        aux, _, logits = tiny.plain_states(model, branch.tokens[:-1], [2, 4, 5])
        assert token != parent.tokens[len(before)] and token not in tiny.STOP_IDS
        assert token in logits[len(before) - 1].topk(20).indices
        assert branch.reply == logits[len(before) :].argmax(-1).tolist()
        assert len(branch.tokens) - len(parent.prompt) <= LIMIT
        torch.testing.assert_close(
            torch.cat(run.store.read(branch.key).aux).float(), aux, rtol=2**-7, atol=1e-3
        )


def test_a_branch_takes_another_likely_token_and_goes_on_as_the_target_would(branched, target):
    assert_true_branches(branched[0], tiny.load(target))


@pytest.mark.parametrize("top_only", [False, True])
def test_so_does_one_from_a_server(options, target, tmp_path, top_only):
    (tmp_path / "states").mkdir()
    settings = {"server.top_logprobs": top_only, "train.branches": 1.5}
    with serving(Mock(target, tmp_path / "states")) as server:
        eagle_train.capture(out=tmp_path / "run", server=server.url, settings=settings, limit=24, **options)
    assert_true_branches(tmp_path / "run", tiny.load(target))


def test_only_training_replies_branch_and_each_prefix_is_stored_once(branched):
    run = StoredRun(branched[0])
    for parent, branch in families(run.folder):
        ours, theirs = run.index.find(branch.key), run.index.find(parent.key)
        assert (ours.split, ours.conversation) == ("train", theirs.conversation) and theirs.split == "train"
        assert run.store.record(branch.key).shared >= len(branch.prompt) - 1 or len(branch.reply) == 1


def test_they_are_trained_on_and_counted_apart_from_the_traffic(branched, options, tmp_path):
    (folder, report), settings = branched, {"train.branches": 0}
    plain = eagle_train.distill(out=tmp_path, settings=settings, **options)
    run = StoredRun(folder)
    made = [run.journal.read(key) for key in as_text(run.index.branches)]
    tokens = sum(len(branch.reply) for branch in made)
    more = {
        "branches": len(made),
        "copying_tasks": len(made) - len(families(folder)),
        "branch_tokens": tokens,
        "stored_bytes": report["data"]["stored_bytes"],
    }
    assert report["data"] == plain["data"] | more and report["sampling"] == plain["sampling"]
    ours, theirs = (splits.examples(StoredRun(each), "train").supervised.sum() for each in (folder, tmp_path))
    assert ours == theirs + tokens - len(made)
    epochs = [StoredRun(each).start()["method"]["epochs"] for each in (folder, tmp_path)]
    assert epochs[0] < epochs[1] == 10 and epochs[0] * ours > epochs[1] * theirs


@pytest.mark.parametrize("share", [0.3, 6])
def test_the_key_caps_their_tokens(options, tmp_path, share):
    data = eagle_train.capture(out=tmp_path, settings={"train.branches": share}, **options)["data"]
    assert 0.4 * share < data["branch_tokens"] / trained_reply_tokens(tmp_path) <= share


@pytest.mark.parametrize(
    "settings", [{"train.epochs": 3}, {"store.max_gb": 1}, {"traffic.keep_replies": True}]
)
def test_a_run_with_a_budget_of_its_own_has_none(target, tmp_path, settings):
    logs = tiny.write_traffic(tmp_path / "logs.jsonl", tiny.sessions(4))
    options = {"target": target, "traffic": logs, "max_tokens": 20}
    assert eagle_train.capture(out=tmp_path / "default", **options)["data"]["branches"] > 0
    assert eagle_train.capture(out=tmp_path / "run", settings=settings, **options)["data"]["branches"] == 0
    assert eagle_train.plan(settings=settings, **options)["estimates"]["branch_tokens"] == 0


def test_they_leave_room_on_a_small_disk(options, branched, tmp_path, monkeypatch, caplog):
    sizes = eagle_train.plan(settings={"train.branches": 0}, sample=60, **options)["estimates"]
    usage = namedtuple("usage", "total used free")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage(0, 0, 10**12 if not shards(tmp_path) else sizes["disk_bytes"])
    )
    data = eagle_train.capture(out=tmp_path, **options)["data"]
    assert 0 < data["branch_tokens"] < branched[1]["data"]["branch_tokens"] / 2
    assert "The disk has room for" in caplog.text


def test_plan_bounds_their_cost(branched, options, target, traffic):
    planned, made = eagle_train.plan(sample=60, **options)["estimates"], branched[1]["data"]["branch_tokens"]
    assert made <= planned["branch_tokens"] < 2.5 * made
    unmeasured = eagle_train.plan(target=target, traffic=traffic)["estimates"]
    assert unmeasured["reply_tokens"] > 20_000 and made <= unmeasured["branch_tokens"] < 5000
    shown = cli(
        "plan", "--target", target, "--traffic", traffic, "--max-tokens", LIMIT, "--sample", 60
    ).stdout
    assert f"{planned['branch_tokens']:,} more tokens from the target" in shown


def test_a_run_that_stops_among_them_goes_on_to_the_same_ones(
    branched, options, tmp_path, monkeypatch, asked
):
    generate = EmbeddedTeacher.generate

    def interrupted(self, requests):
        yield from islice(generate(self, requests), 130)
        if len(asked) > 60:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EmbeddedTeacher, "generate", interrupted)
        eagle_train.distill(out=tmp_path, **options)
    done = set(StoredRun(tmp_path).journal)
    asked.clear()
    eagle_train.distill(out=tmp_path, **options)
    assert families(tmp_path) == families(branched[0]) and asked and done.isdisjoint(asked) and len(done) > 60


def test_training_resumes_to_the_same_weights_without_the_target(branched, options, copy, asked):
    for name in ("report.json", max(copy.glob("checkpoints/step-*"))):
        (copy / name).unlink()
    shutil.rmtree(copy / "head")
    eagle_train.distill(out=copy, **options)
    torch.testing.assert_close(last_checkpoint(copy), last_checkpoint(branched[0]), rtol=0, atol=0)
    assert not asked and not (copy / "earlier").exists()
    with pytest.raises(eagle_train.InputError, match="branches = unset, not 1"):
        eagle_train.distill(out=copy, settings={"train.branches": 1}, **options)


def test_damaged_ones_are_captured_again(options, tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "SECONDS_AT_A_START", 0)
    eagle_train.capture(out=tmp_path / "damaged", settings=GENTLE, **options)
    eagle_train.train(
        out=shutil.copytree(tmp_path / "damaged", tmp_path / "sound"), settings=GENTLE, **options
    )
    zero_second_half(shards(tmp_path / "damaged")[-1])
    eagle_train.train(out=tmp_path / "damaged", settings=GENTLE, **options)
    assert_similar_training(tmp_path / "damaged", tmp_path / "sound")


def test_from_takes_those_that_there_are_and_leaves_the_target_alone(branched, tmp_path, asked):
    def tokens(share):
        out, settings = tmp_path / str(share), {"train.branches": share}
        return eagle_train.train(from_run=branched[0], out=out, epochs=1, settings=settings)["data"][
            "branch_tokens"
        ]

    assert 0 == tokens(0) < tokens(1) < tokens(None) == tokens(50) == branched[1]["data"]["branch_tokens"]
    assert not asked


def test_more_traffic_asks_only_for_what_is_new(options, copy, asked, tmp_path):
    had, more = (
        set(StoredRun(copy).journal),
        tiny.write_traffic(tmp_path / "more.jsonl", tiny.conversations(9, seed=3)),
    )
    eagle_train.capture(out=copy, **options | {"traffic": [options["traffic"], more]})
    run = StoredRun(copy)
    assert had.isdisjoint(asked) and len(asked) < 60
    assert any(run.index.find(branch.key).conversation.startswith("c3-") for _, branch in families(copy))


def test_forget_erases_a_conversations_branches_and_keeps_the_others(options, copy, asked):
    run, before = StoredRun(copy), families(copy)
    parent = next(parent for parent, branch in before if len(branch.reply) > 3)
    last_rows = [
        torch.cat(run.store.read(branch.key).aux)[-1].view(torch.uint8).numpy().tobytes()
        for each, branch in before
        if each == parent and len(branch.reply) > 1
    ]
    assert all(copies_in(copy, row) for row in last_rows)
    assert eagle_train.forget(copy, run.index.find(parent.key).conversation) == {
        "conversations": 1,
        "requests": 1,
    }
    eagle_train.train(out=copy, **options)
    assert families(copy) == [pair for pair in before if pair[0] != parent] and not asked
    assert not any(copies_in(copy, row) for row in last_rows)
    assert len(StoredRun(copy).journal) == len(StoredRun(copy).index)


def test_a_refresh_replays_them_and_a_new_target_drops_them(copy, tmp_path, asked, monkeypatch):
    before, opened, open_sample = families(copy), set(), FeatureStore.open
    monkeypatch.setattr(FeatureStore, "open", lambda self, key: opened.add(key) or open_sample(self, key))
    refreshing.refresh(copy, refreshing.logs(tmp_path, 5), force=True, epochs=1)
    assert families(copy) == before and len(asked) == 160
    assert len(opened & {branch.key for _, branch in before}) > len(before) / 2
    asked.clear()
    refreshing.refresh(copy, target=tiny.save_llama(tmp_path / "next", seed=1), epochs=1)
    assert not families(copy) and len(asked) == len(StoredRun(copy).journal) == 220


@pytest.mark.parametrize("words, together", [(40, False), (110, True)])
def test_only_those_of_a_long_prompt_stay_beside_their_parent(tmp_path, words, together):
    target = tiny.save_llama(tmp_path / "target", max_position_embeddings=1024, num_hidden_layers=5)
    rows = ({"messages": [{"role": "user", "content": f"{at} " + "bike " * words}]} for at in range(8))
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", rows)
    eagle_train.capture(target=target, traffic=traffic, out=tmp_path / "run", max_tokens=24)
    run = StoredRun(tmp_path / "run")
    examples = list(splits.examples(run, "train"))
    assert all((each.prompt_tokens > splits.CHEAP_PROMPT) == together for each in examples)
    groups = [each.conversation for each in examples]
    assert groups == sorted(groups) and len(examples) > 8
    assert len(set(groups)) <= 6 if together else len(set(groups)) == len(examples)


def test_no_branch_is_asked_for_past_the_context(tmp_path, target):
    rows = ({"messages": [{"role": "user", "content": f"{at} " + "bike " * 96}]} for at in range(12))
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", rows)
    eagle_train.capture(target=target, traffic=traffic, out=tmp_path / "run")
    found = families(tmp_path / "run")
    assert found and not StoredRun(tmp_path / "run").skipped
    assert all(
        len(parent.prompt) + branch_position(branch.key, parent.key) + 1 == len(branch.prompt)
        for parent, branch in found
    )


def test_ample_traffic_pays_nothing(target, tmp_path):
    """This head has enough at about 4,300 tokens."""
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(480, seed=1))
    options = {"target": target, "traffic": traffic, "max_tokens": LIMIT}
    ample = eagle_train.capture(out=tmp_path / "ample", **options)["data"]
    light = {"settings": {"traffic.weights": {"chat.jsonl": 0.25}}} | options
    assert eagle_train.capture(out=tmp_path / "light", **light)["data"]["branches"] == 0
    assert eagle_train.plan(reply_tokens=LIMIT // 2, **light)["estimates"]["branch_tokens"] == 0
    assert "if the traffic proves scarce" in cli("plan", "--target", target, "--traffic", traffic).stdout
    assert ample["branches"] == 0 and len(StoredRun(tmp_path / "ample").journal) == 480
    wider = {"head.intermediate_size": 384}
    assert eagle_train.capture(out=tmp_path / "scarce", settings=wider, **options)["data"]["branches"] > 0


def test_stage_by_stage_gives_those_of_one_command(branched, options, tmp_path):
    assert eagle_train.regenerate(out=tmp_path, **options)["data"]["branches"] == 0
    eagle_train.capture(out=tmp_path, **options)
    assert families(tmp_path) == families(branched[0])


def test_a_command_that_needs_no_target_for_the_traffic_adds_none(options, tmp_path, asked):
    eagle_train.capture(out=tmp_path / "run", epochs=3, **options)
    asked.clear()
    for more in {"out": tmp_path / "run"}, {"out": tmp_path / "new", "from_run": tmp_path / "run"}:
        for settings in {}, {"train.copying": 0}:
            data = eagle_train.capture(settings=settings, **more, **options)["data"]
            assert data["branches"] == 0 and not asked


def test_those_that_were_asked_for_stay_until_a_key_of_zero_drops_them(options, tmp_path, asked):
    def sorts(name, **more):
        data = eagle_train.capture(out=tmp_path / name, **more)["data"]
        return data["branches"] - data["copying_tasks"], data["copying_tasks"]

    written, tasks = sorts("run", settings={"train.copying": 2}, **options)
    asked.clear()
    source = {"from_run": tmp_path / "run", "epochs": 3}
    assert written and tasks and sorts("epochs", **source) == (written, tasks)
    assert sorts("written", settings={"train.copying": 0}, **source) == (written, 0)
    assert sorts("tasks", settings={"train.branches": 0}, **source) == (0, tasks)
    assert sorts("run", **options) == (written, tasks)
    assert sorts("run", settings={"train.branches": 0}, **options) == (0, 0) and not asked


def test_from_takes_none_of_a_reply_that_it_holds_out_or_under_a_cap(branched, options, tmp_path):
    settings = {"traffic.held_out_share": 0.4}
    eagle_train.capture(from_run=branched[0], out=tmp_path / "run", settings=settings, **options)
    run, kept = StoredRun(tmp_path / "run"), families(tmp_path / "run")
    assert kept == [pair for pair in families(branched[0]) if run.index.find(pair[0].key).split == "train"]
    assert 0 < len(kept) < len(families(branched[0])) / 2
    capped = eagle_train.capture(from_run=branched[0], out=tmp_path / "capped", settings={"store.max_gb": 1})
    assert capped["data"]["branches"] == 0


def test_they_keep_a_requests_limit_and_temperature_and_leave_a_grammar_alone(target, tmp_path):
    own = [{"max_tokens": 9}, {"temperature": 2.0}, {"response_format": {"type": "json_object"}}]
    rows = [row | own[at % 3] for at, row in enumerate(tiny.conversations(45))]
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", rows)
    eagle_train.capture(target=target, traffic=traffic, out=tmp_path / "run", max_tokens=LIMIT)
    run, model, by_kind = StoredRun(tmp_path / "run"), tiny.load(target), [[], [], []]
    for parent, branch in families(run.folder):
        by_kind[int(run.index.find(parent.key).conversation.removeprefix("c0-")) % 3].append((parent, branch))
    assert max(len(branch.tokens) - len(parent.prompt) for parent, branch in by_kind[0] if parent.cut) == 9
    assert any(branch.reply[:3] != tiny.greedy(model, branch.prompt, 3) for _, branch in by_kind[1])
    assert not by_kind[2]


def test_a_target_that_fails_on_all_of_them_stops_the_run(options, tmp_path, monkeypatch):
    generate = EmbeddedTeacher.generate

    def failing(self, requests):
        requests = list(requests)
        faults = (Skip(each.key, "the server fails", permanent=False) for each in requests)
        return faults if requests[0].rendered else generate(self, requests)

    monkeypatch.setattr(EmbeddedTeacher, "generate", failing)
    with pytest.raises(eagle_train.EagleTrainError, match="latest requests failed"):
        eagle_train.capture(out=tmp_path, settings={"train.branches": 30}, **options)


def test_a_launched_server_starts_once(options, target, tmp_path, monkeypatch):
    starts = []

    @contextmanager
    def launched(*_):
        (tmp_path / "states").mkdir(exist_ok=True)
        with serving(Mock(target, tmp_path / "states")) as server:
            starts.append(server.url)
            yield server.url

    eagle_train.regenerate(out=tmp_path / "run", limit=12, **options)
    shutil.rmtree(tmp_path / "run/features")
    for module in data_stage, choose:
        monkeypatch.setattr(module, "managed_server", launched)
    made = eagle_train.capture(out=tmp_path / "run", limit=12, settings={"server.launch": True}, **options)
    assert made["data"]["branches"] > 0 and len(starts) == 1


def test_under_a_refreshs_cap_they_leave_before_any_conversation(options, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_files, "SHARD_BYTES", 50_000)
    made = eagle_train.distill(out=tmp_path, **options)["data"]
    refreshing.refresh(
        tmp_path, options["traffic"], settings={"refresh.max_gb": 0.85 * made["stored_bytes"] / 1e9}
    )
    run = StoredRun(tmp_path)
    assert len(run.index.own) == 60 and 0 < len(run.index.branches) < made["branches"]
    assert run.store.size() <= 0.85 * made["stored_bytes"]


def test_a_refresh_that_a_release_without_the_key_stopped_goes_on(run, tmp_path, monkeypatch, caplog):
    def stop(_):
        raise KeyboardInterrupt

    folder, logs = refreshing.copy_of(run, tmp_path), refreshing.logs(tmp_path, 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run", stop)
        refreshing.refresh(folder, logs, force=True, epochs=1)
    state = json.loads((path := folder / "generations/2/run.json").read_text())
    del state["stages"]["training"]["train.branches"]
    path.write_text(json.dumps(state))
    assert refreshing.refresh(folder, logs, force=True, epochs=1)["after"] > 1
    assert "begun with other settings" not in caplog.text
