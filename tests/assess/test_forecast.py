"""What the report says of the user's load."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest

import eagle_train
from eagle_train.assess.report.forecast import forecast
from eagle_train.assess.report.verdict import decide
from eagle_train.drafts.config import design_head
from eagle_train.outlook import more_traffic, outlook
from eagle_train.recipe.load import load_recipe
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Sampling
from eagle_train.run.folder import StoredRun
from eagle_train.speed.load import Usage
from eagle_train.target.spec import read_target
from eagle_train.teacher.jobs import Job
from eagle_train.teacher.served import timing
from eagle_train.teacher.served.http import Server
from eagle_train.training.loop import Trainer
from tests.support import tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import SMALL, cli, cli_json

NOON = 1_780_000_000
LENGTHS = [1.7, 2.15, 2.45, 2.6, 2.7, 2.75, 2.78]
APPRAISED = {
    "k": 3,
    "acceptance_length": LENGTHS[2],
    "by_k": [{"k": k, "acceptance_length": length} for k, length in enumerate(LENGTHS, 1)],
    "comparison": {},
    "run_gpu_hours": {"low": 10, "high": 30},
}


@pytest.fixture
def report(long_run):
    return json.loads((long_run / "report.json").read_text())


@pytest.fixture
def forecasts(families):
    def made(name="Qwen3-8B", result=APPRAISED, version=None, rate=None, rival=False, **settings):
        recipe, target = (
            load_recipe(None, {"server.gpu": "H100"} | settings),
            read_target(families / "targets" / name),
        )
        spec = replace(design_head(recipe.head, target), draft_vocab_size=32_000)
        return forecast(result, recipe, target, spec, Vllm(version), Usage(300, 200, rate), rival and spec)

    return made


@pytest.mark.parametrize(
    ("load", "source", "ships"),
    [
        (1, "given", True),
        (32, "given", False),
        (20, "log", False),
        (1, "log", True),
        (8, "log", False),
        (200, "given", False),
        (1, "unknown", False),
    ],
)
def test_the_timing_at_the_users_load_decides(report, load, source, ships):
    report["speed"] = [{"concurrency": 1, "speedup": 1.87}, {"concurrency": 32, "speedup": 0.8}]
    report["load"] |= {"concurrency": load, "source": source}
    assert decide(report)["ship"] == ships


def test_a_load_from_the_log_may_be_too_low_and_one_that_was_not_timed_is_no_pass(report):
    report["speed"] = [{"concurrency": 1, "speedup": 1.87}, {"concurrency": 4, "speedup": 0.9}]
    assert [
        decide(report | {"load": {"concurrency": 1, "source": how}})["ship"] for how in ("given", "log")
    ] == [True, False]
    report["speed"][1]["speedup"] = 1.5
    assert [decide(report | {"load": {"concurrency": n, "source": "given"}})["ship"] for n in (8, 9)] == [
        True,
        False,
    ]


def test_a_layout_that_cannot_hold_the_target_is_widened(forecasts):
    assert forecasts("Kimi-K2.5", **{"server.args": "-tp 8"})["load"]["gpus"] == 16


def test_an_assumed_load_comes_with_the_one_at_which_the_head_loses(forecasts):
    def said(**settings):
        return outlook(APPRAISED | forecasts(**settings)).get("If busier")

    losing = int(said().split()[1])
    half, whole = (forecasts(**{"eval.load": load})["savings"]["speedup"] for load in (losing // 2, losing))
    assert half >= 1 > whole and said(**{"eval.load": 1}) is None


def test_the_estimate_is_at_the_users_load(forecasts):
    light, heavy = (forecasts(**{"eval.load": load}) for load in (1, 256))
    assert (
        light["savings"]["speedup"] > 1.7 > 1 > heavy["savings"]["speedup"]
        and heavy["best_k"] < light["best_k"]
    )
    assert heavy["savings"]["gpu_hours_per_million_tokens"] < 0 and heavy["savings"]["payback_tokens"] is None


@pytest.mark.parametrize(
    ("busier", "words"), [(2, "after 3.1 to 9.4 days"), (12, "after 0.52 to 1.6 days"), (19, "within a day")]
)
def test_savings_and_payback_by_hand(forecasts, busier, words):
    """A million tokens take eight GPUs 1,000 s without the head, and 640 s with it. A quiet day has two million."""
    speed = [{"concurrency": 16, "plain_tokens_per_second": 1000, "tokens_per_second": 1562.5}]
    rate, settings = (
        {"per_day": 10_000 * busier, "busy_per_second": 1},
        {"server.args": "-tp 8", "eval.load": 16},
    )
    result = APPRAISED | forecasts(result=APPRAISED | {"speed": speed}, rate=rate, **settings)
    savings = result["savings"]
    assert savings["measured"] and savings["gpu_hours_per_million_tokens"] == pytest.approx(0.8)
    assert savings["payback_days"] == pytest.approx({"low": 6.25 / busier, "high": 18.75 / busier})
    assert words in outlook(result)["Pays back"]


def test_savings_are_beside_the_draft_that_is_served(forecasts):
    served = {"incumbent": {"row": "incumbent"}, "comparison": {"incumbent": {"acceptance_length": 2.0}}}
    savings = forecasts(result=APPRAISED | served, rival=True)["savings"]
    assert (savings["against"], savings["speedup"]) == ("incumbent", pytest.approx(2.45 / 2))


def test_the_drafts_cache_by_hand(forecasts):
    def cache(**settings):
        return forecasts("Kimi-K2.5", **{"server.gpu": "H200"} | settings)["draft_cache"]["bytes"]

    assert cache(**{"head.attention": "mla"}) == 262_144 * 576 * 2
    assert (
        forecasts(**{"server.args": "-tp 2 --max-model-len 8K"})["draft_cache"]["bytes"]
        == 8192 * 2 * 4 * 128 * 2
    )


def test_a_k_for_each_load_is_given_where_vllm_takes_one(forecasts):
    key = "num_speculative_tokens_per_batch_size"
    result = forecasts()
    schedule = result[key]
    assert [first for first, *_ in schedule] == [1, *(last + 1 for _, last, _ in schedule[:-1])]
    for row in result["by_load"]:
        assert [k for first, last, k in schedule if first <= row["concurrency"] <= last] == [row["best_k"]]
    assert schedule[0][2] > schedule[-1][2]
    assert forecasts(version="0.25")[key] is forecasts(**{"server.args": "-dp 2"})[key] is None


def test_a_finished_run_is_judged_again_for_another_load_without_training(
    run, target, traffic, tmp_path, monkeypatch
):
    monkeypatch.setattr(Trainer, "run", None)
    out = shutil.copytree(run, tmp_path / "run")
    result = eagle_train.distill(target=target, traffic=traffic, out=out, settings=SMALL, gpu="B200", load=48)
    assert result["load"] | {"context": 0} == {
        "concurrency": 48,
        "source": "given",
        "context": 0,
        "gpu": "B200",
        "gpus": 1,
    }
    assert "48 requests at once" in (out / "report.html").read_text()


def test_the_schedule_is_in_a_serve_command_of_its_own(long_run, tmp_path):
    result = eagle_train.evaluate(long_run / "head", from_run=long_run, report=tmp_path / "r.html")
    speculation = json.loads(shlex.split(result["serve_command_by_load"])[-1])
    schedule = speculation["num_speculative_tokens_per_batch_size"]
    assert (
        schedule == result["num_speculative_tokens_per_batch_size"]
        and "per_batch" not in result["serve_command"]
    )
    assert speculation["num_speculative_tokens"] == max(k for *_, k in schedule)
    assert result["run_gpu_hours"] == json.loads((long_run / "report.json").read_text())["run_gpu_hours"]


def rate_of(folder, times, **options):
    rows = [
        {"messages": [{"role": "user", "content": f"q{at % 50}"}], "timestamp": time}
        for at, time in enumerate(times)
    ]
    return eagle_train.ingest(
        tiny.write_traffic(folder / "log.jsonl", rows), out=folder / "out.jsonl", **options
    )["rate"]


def test_the_rate_counts_repeats_and_what_a_limit_leaves_out_and_is_that_of_busy_times(tmp_path):
    busy, night = [NOON + at // 2 for at in range(600)], [NOON + 3600 * hour - 1 for hour in range(1, 25)]
    assert rate_of(tmp_path, busy + night, limit=5) == {"per_day": 624, "busy_per_second": 2}


@pytest.mark.parametrize(
    ("times", "rate"),
    [
        ([NOON] * 9, None),
        ([NOON, NOON + 59], None),
        (["2026-03-01"] * 432 + ["2026-03-02"] * 432, {"per_day": 432, "busy_per_second": 0.005}),
    ],
)
def test_coarse_times_give_a_coarse_rate_or_none(tmp_path, times, rate):
    assert rate_of(tmp_path, times) == rate


def test_a_logs_times_reach_the_report(long_run, target, tmp_path):
    rows = [row | {"timestamp": NOON + 10 * at} for at, row in enumerate(tiny.conversations(12))]
    flags = (
        "--target",
        target,
        "--traffic",
        tiny.write_traffic(tmp_path / "log.jsonl", rows),
        "--max-tokens",
        20,
    )
    result = cli_json("eval", long_run / "head", *flags, "--report", tmp_path / "r.html")
    assert (
        result["load"]["source"] == "log"
        and " of the logged traffic, or " in (tmp_path / "r.html").read_text()
    )
    assert "3 requests at once" in cli("compare", "ngram", "--from", long_run, "--load", 3).stdout


def test_latency_is_taken_from_when_the_tokens_arrive(monkeypatch):
    class Slow:
        def events(self, path, body):
            for seconds, tokens in (0.1, []), (0.4, [5]), (0.3, [6, 7, 8]), (0.3, [9, 2, 3]), (2, []):
                now[0] += seconds
                yield {"choices": [{"token_ids": tokens, "finish_reason": "stop" if seconds == 2 else None}]}

    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    assert vars(timing._streamed(Slow(), "", {})) == pytest.approx({"tokens": 7, "first": 0.5, "last": 1.1})


@pytest.mark.parametrize(
    ("fault", "cause"), [("aborted", "incomplete"), ("cut", "cut off"), (503, "HTTP 503")]
)
def test_a_stream_that_fails_gives_no_timing(target, fault, cause):
    with serving(Mock(target)) as mock:
        server, jobs = Server(mock.url, Recipe().server), [Job("", [5, 6, 7], Sampling(), 4, 0)]
        assert timing._timing(server, jobs, 1).latency["requests"] == 1
        mock.fault = lambda text, attempt: fault
        with pytest.raises(eagle_train.EagleTrainError, match=f"A timed request .*{cause}"):
            timing._timing(server, jobs, 1)


@pytest.fixture(scope="module")
def ample_run(target, tmp_path_factory):
    """An eighth of it is just enough for a smaller head. That of `long_run` is not."""
    folder = tmp_path_factory.mktemp("ample")
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(900, seed=1))
    eagle_train.distill(target=target, traffic=traffic, out=folder / "run", max_tokens=40, epochs=3)
    return folder / "run"


def test_a_smaller_head_shows_what_the_traffic_adds(ample_run, report):
    assert len(report["by_amount"]) == 1
    report = json.loads((ample_run / "report.json").read_text())
    part, whole = report["by_amount"]
    trained = {each.conversation for each in StoredRun(ample_run).index if each.split == "train"}
    assert whole["conversations"] == len(trained) and part["conversations"] == -(-len(trained) // 8)
    assert 1 < part["acceptance_length"] < whole["acceptance_length"] == report["acceptance_length"]
    assert (
        "worth collecting" in (ample_run / "report.html").read_text() and not (ample_run / "smaller").exists()
    )
    flat = [part | {"acceptance_length": whole["acceptance_length"] - 0.1}, whole]
    assert "would add little" in more_traffic({"by_amount": flat})


def test_a_run_that_stops_among_the_smaller_heads_goes_on_or_does_without(ample_run, tmp_path, monkeypatch):
    options, train = {"from_run": ample_run, "epochs": 1, "out": tmp_path / "run"}, Trainer.run

    def stopping(self):
        train(self)
        if self.folder != tmp_path / "run":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run", stopping)
        eagle_train.distill(**options)
    other, erased = (shutil.copytree(tmp_path / "run", tmp_path / name) for name in ("other", "erased"))
    assert len(eagle_train.distill(**options)["by_amount"]) == 2
    assert (
        len(
            eagle_train.distill(**options | {"out": other}, settings={"eval.smaller_heads": False})[
                "by_amount"
            ]
        )
        == 1
    )
    eagle_train.forget(erased, StoredRun(erased).index[0].conversation)
    assert not list(tmp_path.glob("*/smaller"))


def test_a_smaller_head_that_fails_costs_only_its_point(ample_run, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    out = shutil.copytree(ample_run, tmp_path / "run", ignore=shutil.ignore_patterns("report.*"))
    monkeypatch.setattr(Trainer, "run", full)
    options = {"traffic": ample_run.parent / "chat.jsonl", "max_tokens": 40, "epochs": 3}
    assert (
        len(eagle_train.distill(target=StoredRun(out).recipe.target.model, out=out, **options)["by_amount"])
        == 1
    )
    assert "No space left" in caplog.text
