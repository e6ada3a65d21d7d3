"""Each producer's sample against the conversations that it was written to encode."""

import json

import pytest

WHOLE = [
    "anthropic-messages.jsonl",
    "langfuse-observations.jsonl",
    "litellm-spend-logs.json",
    "litellm-standard-payload.jsonl",
    "openai-batch-*.jsonl",
    "openai-chat.jsonl",
    "openai-responses.jsonl",
    "otel-genai-spans.jsonl",
    "prompt-completion.jsonl",
    "sglang-requests.log",
    "sharegpt.json",
    "table.csv",
    "table.parquet",
    "vllm-rendered-prompt.log",
    "vllm-request-body.log",
]
AGENTS = ["claude-code", "codex", "openhands"]


@pytest.fixture
def expected(shared):
    return json.loads((shared / "traffic-samples/expected.json").read_text(encoding="utf-8"))


def comparable(messages):
    """Without reasoning, which only some samples carry, and with call ids under one prefix."""
    messages = [{k: v for k, v in message.items() if k != "reasoning_content"} for message in messages]
    return json.loads(json.dumps(messages).replace("toolu_", "call_"))


@pytest.mark.parametrize("name", [*WHOLE, *AGENTS, "alpaca.json"])
def test_a_sample_gives_the_expected_conversations(load, shared, expected, name):
    found = load(shared / "traffic-samples" / name)
    wanted = expected["conversations"][: 2 if name == "alpaca.json" else 3]
    if name == "claude-code":
        del wanted[0]["messages"][0]
    assert [comparable(row["messages"]) for row in found.rows] == [each["messages"] for each in wanted]
    assert [row.get("tools") for row in found.rows] == [
        None if name in AGENTS else each.get("tools") for each in wanted
    ]
    assert found.skipped == {}
    assert found.summary["conversations"] == len(wanted)
    assert len(found.requests) == 2 * len(wanted) - 1


def test_the_swe_agent_sample_has_its_calls_in_sequence(load, shared):
    found = load(shared / "traffic-samples/swe-agent.traj")
    answer = "Oslo: 4 C, rain. Lima: 19 C, cloudy."
    assert found.texts == [["Weather in Oslo and Lima?", None, "4 C, rain", None, "19 C, cloudy", answer]]
    assert [len(prompt) for prompt in found.prompts] == [1, 3, 5]


@pytest.mark.parametrize(
    "name", [name for name in WHOLE if name.startswith(("ant", "l", "v", "sg", "openai-r"))]
)
def test_sampling_is_the_requests_own(load, shared, expected, name):
    for request in load(shared / "traffic-samples" / name).requests:
        assert expected["params"].items() <= request.sampling.given().items()


@pytest.mark.parametrize(
    "name",
    [
        *AGENTS,
        *(name for name in WHOLE if name.startswith(("ant", "li", "ot", "sg", "openai-b", "openai-r"))),
    ],
)
def test_a_kept_reply_has_its_reasoning(load, shared, expected, name):
    reply = load(shared / "traffic-samples" / name, keep_replies=True).requests[3].logged_reply
    assert reply["reasoning_content"] == expected["reasoning_before_tool_calls"]
    assert [call["function"]["arguments"] for call in reply["tool_calls"]] == [
        {"city": "Oslo"},
        {"city": "Lima"},
    ]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", [*WHOLE, *AGENTS, "alpaca.json", "swe-agent.traj"])
def test_written_rows_give_the_same_requests(load, shared, name, keep):
    first = load(shared / "traffic-samples" / name, keep_replies=keep)
    again = load(first.rows, keep_replies=keep)
    assert [(r.key, r.conversation) for r in again.requests] == [
        (r.key, r.conversation) for r in first.requests
    ]


@pytest.mark.parametrize(
    "name", ["chinese", "code", "general", "math", "mt_bench", "sessions", "support", "tools"]
)
def test_public_traffic_loads_whole(load, shared, name):
    path = shared / f"traffic/{name}.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    found = load(path)
    assert found.skipped == {}
    assert found.summary["conversations"] == len(rows)
    for row, read in zip(rows, found.rows, strict=True):
        assert [m.get("content") or "" for m in row["messages"]] == [
            m["content"] or "" for m in read["messages"]
        ]
        assert (row.get("tools") or None) == read.get("tools")
