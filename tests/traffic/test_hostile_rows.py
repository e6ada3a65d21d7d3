"""Whatever a row's values are, it is read or counted, and what is read is fit for a template."""

import json
import random

import pytest

ODD = [None, True, 0, -1.5, "", "x", "[", "{}", "\ud800", [], [None], ["x"], [[]], {}, {"x": 1}, [{}], 10**30]


def slots(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from slots(item)


def check(request):
    json.dumps(
        [request.messages, request.tools, request.rendered, request.conversation], ensure_ascii=False
    ).encode()
    assert bool(request.messages) != bool(request.rendered)
    for message in [*request.messages, *filter(None, [request.logged_reply])]:
        assert message["role"] in ("system", "user", "assistant", "tool")
        assert isinstance(message["content"], str) and isinstance(message.get("reasoning_content", ""), str)
        assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ()))


def test_mutated_rows_are_each_read_or_counted(load, chat):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    blocks = [
        {"type": "thinking", "thinking": "t"},
        {"type": "tool_use", "id": "u", "name": "f", "input": {}},
    ]
    shapes = [
        chat("q", "a", "q", temperature=1, stop=["s"], tools=[{"name": "f"}], chat_template_kwargs={"a": 1}),
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "q"}]},
                {"role": "assistant", "tool_calls": [call]},
            ]
        },
        {"request": chat("q", system="s"), "response": {"role": "assistant", "content": blocks}},
        {"input": [{"role": "user", "content": "q"}, {"type": "function_call", "call_id": "c", "name": "f"}]},
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": '{"name": "f"}'},
            ]
        },
        {"instruction": "q", "input": "i", "output": "a", "history": [["q", "a"]]},
        {"prompt": "<s>[INST]q[/INST]", "completion": "a"},
    ]
    draw = random.Random(0)
    rows = [json.loads(json.dumps(shape)) for shape in shapes * 300]
    for row in rows:
        holder, key = draw.choice(list(slots(row)))
        holder[key] = draw.choice(ODD)
    found = load(rows, keep_replies=True)
    for request in found.requests:
        check(request)
    faults = sum(count for reason, count in found.skipped.items() if reason != "duplicate")
    assert sum(found.summary["formats"].values()) + faults == len(rows)


def mutated(path, draw):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".log":
        start = draw.randrange(len(text))
        return text[:start] + draw.choice("\n'\"{[(\\") + text[start + draw.randrange(80) :]
    rows = json.loads(f"[{','.join(text.splitlines())}]" if path.suffix == ".jsonl" else f"[{text}]")
    for holder, key in draw.sample(list(slots(rows)), 3):
        holder[key] = draw.choice(ODD)
    return rows


@pytest.mark.parametrize(
    "pattern",
    ["*.jsonl", "*s.json", "sharegpt.json", "*.traj", "*.log", "claude-code/*", "codex/*", "openhands/*"],
)
def test_a_mutated_sample_never_stops_the_run_and_is_mostly_read(load, chat, shared, pattern):
    draw = random.Random(pattern)
    paths = sorted((shared / "traffic-samples").glob(pattern))
    assert paths
    sound = [chat("A sound row in another file")]
    for path in paths:
        survivors = 0
        for _ in range(12):
            source = mutated(path, draw)
            found = load(sound, source, keep_replies=True, redact=draw.random() < 0.3)
            _, *requests = found.requests
            assert found.prompts[0] == ["A sound row in another file"]
            for request in requests:
                check(request)
            assert requests or found.skipped or "Oslo" not in repr(source), path.name
            survivors += bool(requests)
        # Three odd values leave most of a file usable. Batch results give nothing without their requests.
        assert survivors >= 6 or path.name == "openai-batch-output.jsonl", path.name
