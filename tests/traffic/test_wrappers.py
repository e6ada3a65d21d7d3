"""Any log, inside what container runtimes and loggers put around it."""

import gzip
import json

import pytest

from eagle_train.errors import InputError
from eagle_train.traffic import values
from eagle_train.traffic.containers import streams, wrappers

TIME = "2026-05-06T07:08:09.123456789Z"
TEXTS = [["Où est la gare? 你好, " * 9], ['Say "no" | then stop']]
ROWS = [{"messages": [{"role": "user", "content": text}]} for (text,) in TEXTS]
DUMPS = [json.dumps(row, ensure_ascii=False) for row in ROWS]
VLLM = "(APIServer pid=1) INFO 05-06 07:08:09 [request_logger.py:1] "
LOGS = {
    "vllm": [
        VLLM + "Starting",
        *(
            VLLM + line
            for at, dump in enumerate(DUMPS)
            for line in (f"Request {at} JSON body: {dump}", f"Received request chatcmpl-{at}: params: P(n=1)")
        ),
    ],
    "sglang": [
        f'[2026-05-06 07:08:09] {{"event": "request.received.openai", "obj": {dump}}}' for dump in DUMPS
    ],
    "jsonl": ["Listening", DUMPS[0], 'INFO:     10.0.0.1:1 - "GET /health HTTP/1.1" 200 OK', DUMPS[1]],
    "logged json": [f"2026-05-06 07:08:09,123 INFO app: called {dump}" for dump in DUMPS],
    "indented": ["Listening", *(line for row in ROWS for line in json.dumps(row, indent=4).split("\n"))],
    "document": json.dumps(ROWS, indent=1).split("\n"),
    "table": ["prompt,reply", *('"' + text.replace('"', '""') + '",' for (text,) in TEXTS)],
}


def parts(sequence, size=47):
    return [sequence[at : at + size] for at in range(0, len(sequence), size)]


def docker(line):
    return [
        json.dumps({"log": part, "stream": "stdout", "time": TIME}).encode() for part in parts(line + "\n")
    ]


def cri(line):
    *begun, last = parts(line.encode())
    noise = f"{TIME} stderr F ".encode()
    head = f"{TIME} stdout ".encode()
    return [*(each for part in begun for each in (head + b"P " + part, noise)), head + b"F " + last]


def fluent(line):
    tags = ["P"] * (len(parts(line)) - 1) + ["F"]
    rows = (
        {"time": TIME, "stream": "stdout", "_p": tag, "log": part}
        for tag, part in zip(tags, parts(line), strict=True)
    )
    return [json.dumps(row).encode() for row in rows]


def prefixed(prefix):
    return lambda line: [(prefix + line).encode()]


def logged(field, **more):
    return lambda line: [json.dumps({**more, field: line}).encode()]


RUNTIMES = {
    "docker": docker,
    "cri": cri,
    "fluent": fluent,
    "compose": prefixed("llm-1  | "),
    "compose in colour": prefixed("\x1b[36mllm_1  |\x1b[0m "),
    "kubectl": prefixed(f"[pod/llm-7d9/server] {TIME} "),
    "docker logs -t": lambda line: ["".join(f"{TIME} {part}" for part in parts(line)).encode()],
}
LOGGERS = {
    "message": logged("message", levelname="INFO"),
    "loguru": lambda line: [json.dumps({"text": f"12:00 | {line}", "record": {"message": line}}).encode()],
    "elastic": lambda line: [json.dumps({"_source": {"message": line}}).encode()],
    "cloud": logged("textPayload", severity="INFO"),
    "message in docker": lambda line: docker(json.dumps({"msg": line})),
    "collector": lambda line: [
        json.dumps(
            {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": line}}]}]}]}
        ).encode()
    ],
}


def wrapped(wrap, lines):
    return b"".join(part + b"\n" for line in lines for part in wrap(line))


@pytest.mark.parametrize(
    ("wrapper", "log"),
    [
        *((name, log) for name in RUNTIMES for log in LOGS),
        *((name, log) for name in LOGGERS for log in list(LOGS)[:4]),
    ],
)
def test_a_wrapped_log_gives_its_requests(load, wrapper, log):
    found = load(wrapped((RUNTIMES | LOGGERS)[wrapper], LOGS[log]), suffix=".log")
    assert (found.texts, found.skipped) == (TEXTS, {})


def test_it_may_be_compressed_or_saved_by_powershell(load):
    data = wrapped(RUNTIMES["kubectl"], LOGS["vllm"])
    for saved in (gzip.compress(data), data.decode().replace("\n", "\r\n").encode("utf-16")):
        assert load(saved, suffix=".txt").texts == TEXTS


def test_a_record_may_hold_the_row_itself_and_be_one_of_a_page(load):
    assert load([{"severity": "INFO", "jsonPayload": row} for row in ROWS]).texts == TEXTS
    assert load(json.dumps({"events": [{"message": line} for line in LOGS["vllm"]]}, indent=1)).texts == TEXTS


def test_a_call_may_stand_anywhere_in_a_line_or_a_log_in_a_table(load, chat):
    timed = chat("It is 2026-05-06T07:08:09Z now")
    lines = [
        f"2026-05-06T07:08:09Z sent {json.dumps(timed)} in 3 ms",
        f"2026-05-06T07:08:09Z INFO:root:{ROWS[1]!r}",
    ]
    assert load("\n".join(lines), suffix=".log").texts == [["It is 2026-05-06T07:08:09Z now"], TEXTS[1]]
    cells = "".join(f"""{TIME},"{line.replace('"', '""')}"\n""" for line in LOGS["vllm"])
    assert load("@timestamp,message\n" + cells, suffix=".csv").texts == TEXTS


def test_broken_requests_are_counted_at_their_own_lines(load):
    lines = [DUMPS[0][30:], DUMPS[1], DUMPS[0][:60]]
    found = load(wrapped(RUNTIMES["compose"], lines), suffix=".log")
    assert (found.texts, found.lines) == (TEXTS[1:], {"malformed": [1, 3]})
    cut = docker(DUMPS[1]) + docker(DUMPS[0])[:-1]
    assert load(b"\n".join(cut), suffix=".log").skipped == {"malformed": 1}


@pytest.mark.parametrize(("size", "skipped"), [(900, {}), (1100, {"too_long": 1}), (9000, {"too_long": 1})])
def test_a_joined_line_has_the_limit_of_any_other(load, chat, monkeypatch, size, skipped):
    for module in (streams, values, wrappers):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    found = load(wrapped(docker, [json.dumps(chat("x" * size)), DUMPS[1]]), suffix=".log")
    assert (found.texts[-1], found.skipped) == (TEXTS[1], skipped)


def test_a_field_called_message_is_not_taken_for_a_prompt(load):
    rows = [{"message": "Where is my order?"}]
    with pytest.raises(InputError, match=r"traffic\.fields"):
        load(rows)
    assert load(rows, fields={"prompt": "message"}).prompts == [["Where is my order?"]]
    assert load("id | prompt\n1 | Hello\n2 | Again\n", suffix=".txt").prompts == [["Hello"], ["Again"]]
