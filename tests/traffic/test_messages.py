"""Messages in each API's dialect, a request's settings, and its key."""

import json

import pytest

from eagle_train.records import Sampling

SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]
CALL = {"id": "c7", "type": "function", "function": {"name": "stock", "arguments": {"sku": "B2"}}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is B2 in stock?"},
    {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "3 left", "tool_call_id": "c7"},
]
DIALECTS = {
    "openai": {
        "messages": [
            {"content": [{"type": "text", "text": "Be brief."}], "role": "developer"},
            {"Role": " USER", "Content": "Is B2 in stock?"},
            {
                "role": "assistant",
                "content": None,
                "reasoning": "Look.",
                "tool_calls": [{"id": "c7", "function": {"arguments": '{"sku":"B2"}', "name": "stock"}}],
            },
            {"role": "tool", "content": "3 left"},
        ],
        "tools": TOOLS,
    },
    "anthropic": {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: 9"},
            {"type": "text", "text": "Be brief."},
        ],
        "messages": [
            {"role": "user", "content": "Is B2 in stock?"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look."},
                    {"type": "redacted_thinking", "data": "AAAA"},
                    {"type": "tool_use", "id": "c7", "name": "stock", "input": {"sku": "B2"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c7", "content": "3 left"}]},
        ],
        "tools": [{"name": "stock", "input_schema": SCHEMA}],
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Is B2 in stock?"},
            {"type": "reasoning", "summary": [{"text": "Not this."}], "content": [{"text": "Look."}]},
            {
                "type": "function_call",
                "id": "fc",
                "call_id": "c7",
                "name": "stock",
                "arguments": '{"sku":"B2"}',
            },
            {"type": "function_call_output", "call_id": "c7", "output": "3 left"},
        ],
        "tools": [{"type": "function", "name": "stock", "parameters": SCHEMA}, {"type": "web_search"}],
    },
}


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: {"request": body, "response": None}])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_api_gives_the_same_requests_under_pinned_keys(load, dialect, wrap):
    requests = load([wrap(DIALECTS[dialect])]).requests
    history = [HISTORY[0] | {"role": "developer" if dialect == "openai" else "system"}, *HISTORY[1:]]
    assert [(request.messages, request.tools) for request in requests] == [
        (history[:2], TOOLS),
        (history, TOOLS),
    ]
    assert [request.key for request in requests] == [
        "e075858580856b5950fa636c35dbbba6",
        "70c3981970ec75e2e89018bf07d57763",
    ]


def test_a_developer_message_keeps_its_role_and_a_system_messages_key_name_and_split(load):
    def read(role):
        rules = {"role": role, "content": "Be brief.", "name": "ops"}
        rows = [{"messages": [HISTORY[0], rules, {"role": "user", "content": f"Q{n}"}]} for n in range(40)]
        rows += [{"system": "Unused.", "messages": [rules, HISTORY[1]]}, {"messages": [rules]}]
        return load([*rows, {"input": [{"role": role, "content": "Rules"}, HISTORY[1]]}], hold_out=True)

    developer, system = read("developer"), read("system")
    assert developer.summary["skipped"] == system.summary["skipped"] == {"no_turn": 1}
    for requests in developer.requests, load(developer.rows, hold_out=True).requests:
        assert [(r.key, r.conversation, r.split) for r in requests] == [
            (r.key, r.conversation, r.split) for r in system.requests
        ]
        assert [request.messages[-2]["role"] for request in requests] == ["developer"] * 42


def test_keys_with_settings_rendered_prompts_and_kept_replies_are_pinned(load, chat):
    rows = [
        chat("é", temperature=1, stop="x", chat_template_kwargs={"b": 1, "a": 2}),
        {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"},
        chat("Q", "A"),
    ]
    assert [request.key for request in load(rows, keep_replies=True).requests] == [
        "7139202e1ca4f81f308d49678a4d3cc7",
        "a390826a603e42fdd72dfd102ec091c6",
        "f16c6de4a5f9ff1687998387632c916e",
    ]


def test_a_key_ignores_ids_and_spelling_but_not_settings(load, chat):
    def key(**fields):
        return load([chat("Q", **fields)]).requests[0].key

    assert key(temperature=1, max_tokens=9) == key(
        id="x", session_id="s", max_output_tokens="9", temperature=1.0
    )
    settings = [{}, {"seed": 1}, {"tools": TOOLS}, {"chat_template_kwargs": {"enable_thinking": False}}]
    assert len({key(**fields) for fields in settings}) == 4


def test_arguments_keep_their_order_and_their_digits(load):
    def arguments(text):
        turn = {"role": "assistant", "function_call": {"name": "f", "arguments": text}}
        row = {"messages": [HISTORY[1], turn, {"role": "function", "content": "ok"}]}
        return list(load([row]).requests[1].messages[1]["tool_calls"][0]["function"]["arguments"].items())

    assert arguments(f'{{"z": {10**30 + 1}, "a": 2}}') == [("z", 10**30 + 1), ("a", 2)]
    assert arguments('{"cut": ') == arguments("[1]") == []


def test_sampling_and_the_thinking_switch(load, chat):
    rows = [
        chat(
            "a",
            top_k=-1,
            stop_sequences=["END"],
            max_tokens=5,
            max_completion_tokens=7,
            thinking={"type": "disabled"},
        ),
        chat("b", temperature="0,5", reasoning_effort="low", extra_body={"min_p": 0.1}),
    ]
    first, second = load(rows).requests
    assert first.sampling == Sampling(top_k=0, stop=("END",), max_tokens=7)
    assert first.template_kwargs == {"enable_thinking": False}
    assert second.sampling == Sampling(temperature=0.5, min_p=0.1)
    assert second.template_kwargs == {"enable_thinking": True, "reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        *(({"temperature": value}, "bad_sampling") for value in (-1, 2.5, "hot", True, [1])),
        *(({"max_tokens": value}, "bad_sampling") for value in (0, 1.5, "2.000", "2,000", 10**30)),
        ({"top_p": 0}, "bad_sampling"),
        ({"stop": [1]}, "bad_sampling"),
        ({"messages": []}, "no_turn"),
        ({"messages": [{"role": "user", "content": " "}]}, "no_turn"),
        ({"messages": [{"role": "system", "content": "Rules"}]}, "no_turn"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown_role"),
        ({"messages": [{"role": "user"}]}, "bad_shape"),
        ({"messages": 7}, "bad_shape"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "images"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "unsupported_content"),
    ],
)
def test_a_bad_row_is_skipped_and_located(load, chat, fields, reason):
    found = load([chat("good"), chat("bad") | fields])
    assert (found.prompts, found.lines) == ([["good"]], {reason: [2]})


def test_lone_surrogates_are_replaced(load, chat):
    rows = [chat("a\ud83d b 😀")]
    assert load(rows).prompts == load(json.dumps(rows, indent=1)).prompts == [["a\ufffd b 😀"]]


def test_turns_of_weight_zero_are_history_only(load, chat):
    row = chat("q1", "a1", "q2", "a2", "q3", "a3")
    row["messages"][1]["weight"] = row["messages"][5]["weight"] = 0
    found = load([row])
    assert found.prompts == load(found.rows).prompts == [["q1", "a1", "q2"]]


def test_replies_are_kept_only_from_the_named_model(load, chat):
    rows = [chat("a", "A", model="ours-8b"), chat("b", "B", model="theirs"), chat("c", model="ours-8b")]

    def kept(keep):
        return [r.logged_reply and r.logged_reply["content"] for r in load(rows, keep_replies=keep).requests]

    assert (kept(False), kept(True), kept("ours-*")) == ([None] * 3, ["A", "B", None], ["A", None, None])


def test_a_kept_reply_may_come_from_a_later_requests_history(load, chat):
    requests = load([chat("q1"), chat("q1", "a1", "q2")], keep_replies=True).requests
    assert [request.logged_reply for request in requests] == [{"role": "assistant", "content": "a1"}, None]
