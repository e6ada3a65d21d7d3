"""Each request's time, and --since and --until."""

import json
import os
import time
from datetime import UTC, date, datetime, timedelta

import pytest

import eagle_train
from eagle_train import InputError
from tests.support.refreshing import logs
from tests.support.runs import cli_json, refused


def at(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


NOON = at("2026-03-02T12:00:00")


@pytest.mark.parametrize(
    "fields",
    [
        {"timestamp": "2026-03-02T12:00:00Z"},
        {"Timestamp": " 2026-03-02 12:00:00,250"},
        {"createdAt": "2026-03-02T14:00:00+02:00"},
        {"date": "2026/03/02 12:00:00 UTC"},
        {"time": 0.35, "created": NOON},
        {"ts": NOON + 0.5},
        {"@timestamp": str(NOON * 1000)},
        {"startTime": NOON * 10**9, "timestamp": NOON + 9},
        {"response": {"created": NOON}},
    ],
)
def test_a_row_has_its_time_however_it_is_written(load, chat, fields):
    assert [each.time for each in load([chat("Hi", **fields)]).requests] == [NOON]


@pytest.mark.parametrize(
    "value", ["03/02/2026", "soon", 17, -NOON, 1e300, True, [NOON], {"a": 1}, "²", "9" * 5000]
)
def test_what_is_no_time_or_is_ambiguous_costs_no_row(load, chat, value):
    assert [each.time for each in load([chat("Hi", timestamp=value)]).requests] == [0]


def test_a_home_made_log_names_its_time(load):
    rows = [{"q": "Hi", "meta": {"when": "2026-03-02T12:00"}, "date": "2020-01-01"}]
    assert load(rows, fields={"prompt": "q", "time": "meta.when"}).requests[0].time == NOON


def vllm_line(stamp, text="Hi"):
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    return (
        f"(APIServer pid=7) INFO {stamp} [request_logger.py:83] Request chatcmpl-{text} JSON body: {body}\n"
    )


def test_vllms_lines_take_their_year_from_the_file(load, tmp_path):
    (path := tmp_path / "vllm.log").write_text(
        vllm_line("12-31 23:00:00", "a") + vllm_line("01-01 01:00:00", "b")
    )
    os.utime(path, (at("2025-01-02"),) * 2)
    assert [each.time for each in load(path).requests] == [at("2024-12-31T23:00"), at("2025-01-01T01:00")]


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda line: (
            json.dumps({"log": line, "stream": "stdout", "time": "2026-03-02T12:00:00.123456789Z"}) + "\n"
        ),
        lambda line: f"2026-03-02T12:00:00.1Z stdout F {line}",
    ],
)
def test_a_container_runtimes_time_wins_over_the_servers_local_one(load, wrapped):
    assert load(wrapped(vllm_line("03-02 20:00:00")), suffix=".log").requests[0].time == NOON


def test_a_time_in_the_users_text_is_not_the_requests(load):
    line = (
        'Request chatcmpl-1 JSON body: {"messages": [{"role": "user", "content": "2026-03-02T12:00:00Z"}]}\n'
    )
    assert load(line, suffix=".log").requests[0].time == 0


DATED = (
    "claude-code codex openhands langfuse-observations.jsonl litellm-spend-logs.json litellm-standard-payload.jsonl "
    "openai-responses.jsonl otel-genai-spans.jsonl sglang-requests.log"
)


@pytest.mark.parametrize("name", DATED.split())
def test_every_format_with_times_keeps_them_through_ingest(load, shared, name):
    found = load(shared / "traffic-samples" / name)
    assert all(0 <= each.time - at("2026-01-01") < 60 for each in found.requests)
    again = load(found.rows).requests
    assert {each.key: each.time for each in again} == {each.key: each.time for each in found.requests}


@pytest.mark.parametrize(
    "case", ["gemini-cli-session/session.jsonl", "opencode-export/session.json", "otel-message-events"]
)
def test_so_do_the_other_agents(load, shared, case):
    assert all(
        at("2026-01-01") < each.time < at("2026-04-01") for each in load(shared / "cases" / case).requests
    )


def test_a_batch_is_dated_by_its_results(load, shared):
    files = sorted((shared / "traffic-samples").glob("openai-batch-*"))
    assert at("2026-01-01") in {each.time for each in load(*files).requests}


def growing(chat):
    """One conversation, asked on three days."""
    texts = "a", "1", "b", "2", "c", "3"
    return [chat(*texts[: 2 * day], timestamp=f"2026-03-0{day}T12:00:00Z") for day in (1, 2, 3)]


def session():
    rows = [
        {"type": role, "uuid": f"{day}{role}", "sessionId": "s", "timestamp": f"2026-03-0{day}T12:00:00Z"}
        | {"message": {"role": role, "content": text}}
        for day, texts in enumerate(("a1", "b2", "c3"), 1)
        for role, text in zip(("user", "assistant"), texts, strict=True)
    ]
    return [
        row | {"parentUuid": above and above["uuid"]} for above, row in zip([None, *rows], rows, strict=False)
    ]


@pytest.mark.parametrize("form", ["requests", "session", "ingested"])
@pytest.mark.parametrize(
    ("period", "asked"),
    [
        ({"since": "2026-03-02"}, "bc"),
        ({"until": "2026-03-02T12:00"}, "a"),
        ({"since": "2026-03-02T12:00", "until": "2026-03-03"}, "b"),
    ],
)
def test_a_period_takes_turns_and_keeps_their_history(load, chat, form, period, asked):
    rows = session() if form == "session" else growing(chat)
    found = load(load(rows).rows if form == "ingested" else rows, **period)
    assert found.prompts == [list("a1b2c"[: "a1b2c".index(last) + 1]) for last in asked]
    assert load(found.rows).prompts == found.prompts


def test_a_request_that_is_repeated_counts_in_both_periods(load, chat):
    rows = [chat("Hi", timestamp=day) for day in ("2026-03-01", "2026-03-09")]
    assert load(rows, since="2026-03-05").prompts == load(rows, until="2026-03-05").prompts == [["Hi"]]


def test_the_limit_samples_within_the_period(load, chat):
    rows = [chat(f"q{number}", timestamp=f"2026-03-{1 + number % 20:02}") for number in range(200)]
    found = load(rows, since="2026-03-19", limit=15, hold_out=True)
    assert len(found.requests) == 15 and min(each.time for each in found.requests) >= at("2026-03-19")


def test_rows_without_a_time_are_named(load, chat, caplog):
    assert load([chat("a", timestamp=NOON), chat("b")], since="2026-01-01").prompts == [["a"]]
    assert "1 rows, from" in caplog.text and ".jsonl:2 on, have no time" in caplog.text
    with pytest.raises(InputError, match=r"cannot choose.*traffic\.fields\.time"):
        load([chat("a")], since="2026-01-01")


def test_an_age_counts_from_when_a_run_began(target, tmp_path, monkeypatch):
    options = {
        "target": target,
        "traffic": logs(tmp_path, 2, 12, days_ago=6),
        "out": tmp_path / "run",
        "max_tokens": 2,
    }
    first = eagle_train.regenerate(since="7d", **options)["data"]
    (tmp_path / "logs/2.jsonl").touch()
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 2 * 86400)
    assert eagle_train.regenerate(since="7d", **options)["data"] == first


def test_the_command_line_and_python_take_dates_and_ages(chat, tmp_path):
    now, path = datetime.now(UTC), tmp_path / "log.jsonl"
    rows = [chat(f"q{days}", timestamp=(now - timedelta(days=days)).isoformat()) for days in (1, 5, 30)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = "ingest", path, "--out", tmp_path / "out.jsonl"
    for flags, count in [
        (("--since", "7d"), 2),
        (("--since", "2 weeks", "--until", "36h"), 1),
        (("--set", "traffic.since=20200101"), 3),
    ]:
        assert cli_json(*command, *flags)["requests"] == count
    assert (
        eagle_train.ingest(
            path, out=tmp_path / "out.jsonl", since=date(2020, 1, 1), until=now - timedelta(days=2)
        )["requests"]
        == 2
    )
    assert "such as 2026-03-01" in refused(*command, "--since", "03/01/2026")
    assert "is not before" in refused(*command, "--since", "1d", "--until", "2d")
    assert "the traffic runs from" in refused(*command, "--since", "1h")
