"""The estimate, against a real tokenization of every request."""

import gc
import json

import numpy as np
import pytest

import eagle_train
from eagle_train.recipe.options import resolve
from eagle_train.records import Request
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.sizing import calibration, estimate, prefixes, survey
from eagle_train.sizing.template import Template
from eagle_train.sizing.workload import measure_workload
from eagle_train.target.spec import target_of
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.traffic import open_traffic
from scripts.scale import estimate as mixed
from tests.support import tiny
from tests.support.runs import SMALL


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    return folder, mixed.save_target(folder, mixed.Writer(), context=16384)


def workload_of(target, rows, folder, reply_length=10, **settings):
    recipe = resolve(None, {"target": target, "settings": settings})
    log = tiny.write_traffic(folder / "log.jsonl", rows)
    with open_traffic([str(log)], recipe.traffic, hold_out=True) as found:
        return measure_workload(found.requests(), recipe, target_of(recipe), reply_length)


TRAFFIC = {
    "chats": lambda writer: mixed.chats(writer, 3000),
    "agents": lambda writer: mixed.sessions(writer, 10, 12),
    "mixed": lambda writer: [*mixed.chats(writer, 2500), *mixed.documents(writer, 30, 8000)],
    "too long": lambda writer: [*mixed.chats(writer, 500), *mixed.documents(writer, 4, 30000)],
    "few": lambda writer: mixed.chats(writer, 30),
}


@pytest.mark.parametrize("kind", TRAFFIC)
def test_a_bounded_sample_gives_the_tokens_in_either_order(bpe, tmp_path, monkeypatch, kind):
    (target, tokenizer), rows, spent = bpe, list(TRAFFIC[kind](mixed.Writer())), []
    real, chat = mixed.tokenized(tokenizer, rows, context=16384), Tokenizer.chat
    monkeypatch.setattr(Tokenizer, "chat", lambda *a, **k: spent.append(len(ids := chat(*a, **k))) or ids)
    monkeypatch.setattr(calibration, "MEASURED_TOKENS", 100_000)
    monkeypatch.setattr("eagle_train.sizing.workload.RIVALS_TOKENS", 25_000)
    for order in (rows, rows[::-1]):
        spent.clear()
        errors = mixed.errors(target, tmp_path / "log.jsonl", order, real)
        assert max(map(abs, errors.values())) <= (0 if kind == "few" else 0.1), errors
        assert abs(errors["longest_prompt"]) < 0.03 and sum(spent) < 200_000 and len(spent) < 400


def test_prompts_that_were_logged_as_ids_are_counted_exactly(bpe, monkeypatch):
    monkeypatch.setattr(calibration, "MEASURED_TOKENS", 20_000)
    recipe, shared = resolve(None, {"target": bpe[0]}), [0] * 5000
    prompts = [shared[: at % 2 * 5000] + [at + 1] * (10 + at) for at in range(300)]
    requests = (Request(f"{at:032x}", str(at), rendered=ids) for at, ids in enumerate(prompts))
    workload = measure_workload(requests, recipe, target_of(recipe), 10)
    assert workload.examples.prompt_tokens.tolist() == list(map(len, prompts))
    assert workload.distinct_prompt_tokens == pytest.approx(5000 + sum(range(10, 310)), rel=0.03)


@pytest.mark.parametrize("size", [50, prefixes.AT_ONCE + 50])
def test_distinct_prefixes_are_counted_wherever_their_repeats_lie(size):
    chance, sample = np.random.default_rng(0), prefixes.PrefixSample()
    stems = [chance.bytes(size) for _ in range(3)]
    for owner in range(30):
        text = stems[owner % 3] + bytes([owner]) + chance.bytes(size - 1)
        sample.add(0, text, np.ones(len(text), np.float32), owner)
    owners, _, weights = sample.members()
    assert weights.sum() == pytest.approx(33 * size, rel=0.02) and len(owners) <= prefixes.KEPT


def test_the_survey_holds_a_bounded_sample_and_reads_a_session_once(monkeypatch):
    def session(count):
        messages = []
        for at in range(count):
            messages = [*messages[: at % 100], {"role": "user", "content": f"{at:05} " * 200}]
            yield Request(f"{at * 0x9E3779B97F4B % 2**48:012x}{at:020x}", f"held-{at // 100}", messages)

    read, bytes_of = [], survey.bytes_of
    monkeypatch.setattr(survey, "bytes_of", lambda piece: read.append(1) or bytes_of(piece))
    surveyed = survey.Survey(session(10_000), Template(None, None))
    alive = sum(type(each) is Request and each.conversation.startswith("held-") for each in gc.get_objects())
    assert len(surveyed) == len(read) == 10_000 and 0 < alive < 1000


def test_its_examples_are_those_that_the_run_trains_on(target, tmp_path):
    settings = SMALL | {"traffic.keep_replies": True}
    refused = {"messages": [{"role": "user", "content": "refuse"}]}
    estimated = workload_of(target, [*tiny.sessions(12), refused], tmp_path, **settings).examples
    eagle_train.capture(
        target=target, traffic=tmp_path / "log.jsonl", out=tmp_path / "run", settings=settings
    )
    real = splits.examples(StoredRun(tmp_path / "run"), "train")
    for column in ("key", "prompt_tokens", "supervised", "weight"):
        assert getattr(estimated, column).tolist() == getattr(real, column).tolist()
    assert (np.diff(estimated.conversation) > 0).tolist() == (np.diff(real.conversation) > 0).tolist()


def test_replies_keep_to_their_own_limit_and_to_the_context(target, tmp_path):
    rows = [row | {"max_tokens": 5} for row in tiny.conversations(6)]
    rows += [*tiny.conversations(4, seed=1), {"messages": [{"role": "user", "content": "x" * 495}]}]
    workload = workload_of(target, rows, tmp_path, reply_length=20.5)
    assert workload.longest_prompt == 502 and workload.reply_tokens == 6 * 5 + 4 * 20.5 + 10


def test_the_memory_check_sees_a_long_prompt_that_comes_last_or_is_stored(target, tmp_path, monkeypatch):
    long = [{"messages": [{"role": "user", "content": f"{at}" * 400}]} for at in range(5)]
    log = tmp_path / "log.jsonl"
    monkeypatch.setattr(
        estimate, "memory_bytes", lambda _, __, load, *a: 10**18 * (load.longest_prompt > 400)
    )
    options = {"target": target, "traffic": log, "out": tmp_path / "run", "max_tokens": 4}
    for count, capture in ((2100, False), (10, True)):
        log.write_text("".join(json.dumps(row) + "\n" for row in [*tiny.conversations(count), *long]))
        if capture:
            eagle_train.capture(**options)
        with pytest.raises(eagle_train.InputError, match="Training needs"):
            eagle_train.distill(**options)
    with pytest.raises(eagle_train.InputError, match="Training needs"):
        eagle_train.distill(from_run=tmp_path / "run", out=tmp_path / "new")


@pytest.mark.parametrize(
    "unusable",
    [
        lambda at: {"messages": [{"role": "user", "content": f"{at}" * 600}]},
        lambda at: {"prompt": [at, 2**63]},
    ],
    ids=["too long", "no such id"],
)
@pytest.mark.parametrize("usable", [0, 10])
def test_requests_that_will_be_skipped_take_no_steps_away(run, target, tmp_path, unusable, usable):
    log = tiny.write_traffic(
        tmp_path / "log.jsonl", [*map(unusable, range(100)), *tiny.conversations(usable)]
    )
    for init in (None, run / "head"):
        estimates = eagle_train.plan(target=target, traffic=log, init=init, max_tokens=4)["estimates"]
        steps = 0 if not usable else 1 if init else 2  # A new head also trains on branches.
        assert (estimates["reply_tokens"], estimates["steps"]) == (4 * usable, steps)


@pytest.mark.parametrize("weight", [0.5, 4])
def test_the_planned_steps_follow_the_weights(target, tmp_path, weight):
    log = tiny.write_traffic(tmp_path / "log.jsonl", tiny.sessions(40, turns=1))
    settings = {"traffic.keep_replies": True, "traffic.weights": {"*": weight}, "train.batch_tokens": 40}
    options = {"target": target, "traffic": log, "out": tmp_path / "run", "epochs": 2, "settings": settings}
    planned = eagle_train.plan(**options)["estimates"]["steps"]
    assert planned == pytest.approx(eagle_train.train(**options)["training"]["steps"], rel=0.1, abs=1)
