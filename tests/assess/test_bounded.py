"""Scoring holds a few prompts at a time. The tests count those that are alive while the head is at work."""

import gc

import pytest
import torch

import eagle_train
from eagle_train.acceptance import Acceptance
from eagle_train.assess.scorer import Scorer
from eagle_train.records import Request
from eagle_train.stages import report
from eagle_train.teacher.served import probe, speculation
from eagle_train.teacher.served.counters import Counters
from eagle_train.teacher.served.teacher import ServedTeacher
from tests.support import tiny
from tests.support.mock_server import Mock, serving

REQUESTS, MOST_ALIVE = 90, 45
OPENING = " ".join(tiny.WORDS * 4)[:300]
"""So long that about a dozen prompts fill a batch."""
SETTINGS = {"generate.max_tokens": 3, "server.concurrency": 2, "eval.concurrency": [1]}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    turns = ([("user", f"{OPENING}{at}"), ("assistant", "card")] for at in range(REQUESTS))
    rows = ({"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns)
    return tiny.write_traffic(tmp_path_factory.mktemp("log") / "chat.jsonl", rows)


@pytest.fixture
def alive(target, monkeypatch):
    """How many different prompts there are, as ids or as requests, at some moments of the command."""
    counts, calls = [], []
    marker = Mock(target).tokenize({"messages": [{"role": "user", "content": OPENING}]})[:40]

    def count():
        ids, texts = set(), set()
        gc.collect()
        for each in gc.get_objects():
            if type(each) is torch.Tensor and each.dim() == 1 and each[:40].tolist() == marker:
                each = each.tolist()
            if type(each) is list and len(each) > 300 and type(each[0]) is int and each[:40] == marker:
                ids.add(tuple(each[300:305]))
            elif type(each) is Request and OPENING in str(each.messages):
                texts.add(each.key)
        counts.append(max(len(ids), len(texts)))

    def counting(owner, name, when):
        function = getattr(owner, name)

        def counted(*given, **named):
            calls.append(name)
            if calls.count(name) in when:
                count()
            return function(*given, **named)

        monkeypatch.setattr(owner, name, counted)

    counting(Scorer, "_batch", (1, 6))
    counting(report, "appraise", (1,))
    monkeypatch.setattr("eagle_train.teacher.embedded.SORTED_TOKENS", 2000)
    monkeypatch.setattr("eagle_train.teacher.embedded.CPU_BATCH", 4)
    return counts


def bounded(counts):
    return 5 < max(counts) < MOST_ALIVE


@pytest.mark.parametrize("kept", [False, True], ids=["regenerated", "logged"])
def test_eval_and_its_report(run, target, log, tmp_path, alive, kept):
    settings = SETTINGS | {"traffic.keep_replies": kept, "eval.samples": 2}
    result = eagle_train.evaluate(
        run / "head", target=target, traffic=log, report=tmp_path / "r.html", settings=settings
    )
    assert result["replies"] > 80 and bounded(alive), alive


@pytest.mark.parametrize("command", [eagle_train.evaluate, eagle_train.verify])
def test_beside_a_server_that_speculates(run, target, log, monkeypatch, alive, command):
    for module in (probe, speculation):
        monkeypatch.setattr(module, "read_counters", lambda server: Counters(Acceptance(0, (0, 0)), 0))
    captured, capture = [], ServedTeacher.capture
    monkeypatch.setattr(ServedTeacher, "capture", lambda *given: captured.append(1) or capture(*given))
    with serving(Mock(target)) as mock:
        options = {"target": target, "traffic": log, "limit": REQUESTS, "settings": SETTINGS}
        result = command(run / "head", server=mock.url, **options)
    assert result["replies"] > 80 and result["k"] == 2 and captured and bounded(alive), alive


def test_a_runs_report(target, log, tmp_path, alive, monkeypatch):
    """The training requests are scored too, to make the test split large."""
    folder, settings = tmp_path / "run", SETTINGS | {"traffic.keep_replies": True, "train.epochs": 0}
    eagle_train.train(target=target, traffic=log, out=folder, settings=settings)
    keys = report.splits.keys
    monkeypatch.setattr(
        report.splits,
        "keys",
        lambda run, split, **named: keys(run, "train", **named) + keys(run, split, **named),
    )
    result = eagle_train.distill(target=target, traffic=log, out=folder, settings=settings)
    assert result["replies"] > 70 and bounded(alive), alive


def test_diagnose(run, target, log, alive):
    result = eagle_train.diagnose(run / "head", target=target, traffic=log, max_tokens=3)
    assert result["experiments"] and bounded(alive), alive
