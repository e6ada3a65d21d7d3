"""Prompts that were never templated, prefills, constraints, and the log's own counts of tokens."""

import json

import pytest

TOOLS = [{"type": "function", "function": {"name": "f"}}]
SCHEMA = {"type": "object"}
OPEN = {"continue_final_message": True, "add_generation_prompt": False}
BODY = {"model": "m", "prompt": "def add(", "max_tokens": 9}
TEXT = {"object": "text_completion", "choices": [{"text": "a, b):"}]}
AS_MESSAGE = [{"role": "user", "content": "def add("}]


def reply(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


def twice(load, rows, **settings):
    """What is read from the rows, which must also be what is read from `ingest`'s file."""
    found = load(rows, **settings)
    assert [r.key for r in load(found.rows, **settings).requests] == [r.key for r in found.requests]
    return found


@pytest.mark.parametrize(
    "row",
    [
        BODY,
        {"request": BODY},
        {"method": "POST", "url": "/v1/completions", "body": {"prompt": "def add("}},
        {
            "type": "GENERATION",
            "traceId": "t",
            "name": "OpenAI-generation",
            "input": "def add(",
            "output": "a",
        },
        {"endpoint": "/v1/completions", "prompt": "def add("},
        {"prompt": "def add(", "response": TEXT},
        {"custom_id": "1", "url": "/v1/completions", "body": BODY},
        {"call_type": "atext_completion", "messages": AS_MESSAGE},
        {"call_type": "atext_completion", "spend": 0, "proxy_server_request": BODY},
        {"event": "request.received.openai", "obj": BODY},
        {"type": "GENERATION", "traceId": "t", "input": "def add(", "output": TEXT},
        {"name": "x", "attributes": {"llm.prompts": ["def add("], "openinference.span.kind": "LLM"}},
        {
            "name": "openai.completion",
            "attributes": {"llm.request.type": "completion", "gen_ai.prompt.0.user": "def add("},
        },
        {"gen_ai.operation.name": "text_completion", "gen_ai.input.messages": json.dumps(AS_MESSAGE)},
    ],
)
def test_a_completions_prompt_is_not_templated(load, row):
    (request,) = twice(load, [row]).requests
    assert (request.rendered, request.template_kwargs) == ("def add(", {"add_special_tokens": True})


def test_a_data_sets_prompt_still_is(load):
    rows = [{"prompt": "a", "model": "m"}, BODY | {"response": "b"}, {"request": {"prompt": "c"}}]
    rows += [BODY | {"system": "Rules"}, {"prompt": "d", "url": "https://example.org/api/completions"}]
    rows += [{"request": {"model": "m", "prompt": "e"}, "response": {"response": "E", "done": True}}]
    assert load(rows).prompts == [["a"], ["def add("], ["c"], ["Rules", "def add("], ["d"], ["e"]]
    assert load("prompt,model,max_tokens\nf,m,9\n", suffix=".csv").prompts == [["f"]]


def test_each_prompt_of_a_batch_is_a_request(load):
    body = BODY | {"prompt": ["one", "two"], "add_special_tokens": False}
    log = f"Request 1 JSON body: {json.dumps(body)}\n"
    for source in ([{"request": body, "response": {"usage": {"prompt_tokens": 2}}}], log):
        found = [(r.rendered, r.template_kwargs, r.logged_prompt) for r in twice(load, source).requests]
        assert found == [("one", {}, None), ("two", {}, None)]


def prefilled(chat, **fields):
    row = chat("List them.", "1. ")
    row["messages"][1] |= fields
    return row


def test_a_prefill_is_continued(load, chat):
    rows = [
        {"request": prefilled(chat) | OPEN, "response": reply("Figs")},
        {"request": prefilled(chat) | {"extra_body": OPEN}, "response": reply("Figs")},
        {"call_type": "completion", **prefilled(chat, prefix=True), "response": reply("Figs")},
        {"request": prefilled(chat), "response": {"type": "message", "role": "assistant", "content": "Figs"}},
        {"call_type": "anthropic_messages", **prefilled(chat), "response": reply("Figs")},
        {"path": "/v1/messages", "body": prefilled(chat), "response": "Figs"},
        {
            "gen_ai.system": "anthropic",
            "gen_ai.prompt": prefilled(chat)["messages"],
            "gen_ai.completion": "Figs",
        },
        {"input": prefilled(chat, status="incomplete")["messages"], "output": "Figs"},
    ]
    for row in rows:
        found = twice(load, [row], keep_replies=True)
        (request,) = found.requests
        assert (found.prompts, request.template_kwargs) == ([["List them.", "1. "]], OPEN)
        assert request.logged_reply["content"] == "Figs"
        assert found.rows[0].items() >= OPEN.items() and found.texts == found.prompts


def test_a_prefilled_turn_folds_with_the_next_and_is_asked_once(load, chat):
    found = twice(load, [chat("List them.", "1. Figs", "More"), prefilled(chat) | OPEN])
    assert (found.prompts, len(found.rows)) == ([["List them.", "1. "], ["List them.", "1. Figs", "More"]], 1)


def test_a_request_may_end_with_a_finished_turn_and_a_logger_may_add_the_reply(load, chat):
    rows = [
        {"request": chat("a", "A"), "response": reply("More")},
        {"request": chat("b", "B"), "response": reply("B\n")},
    ]
    found = twice(load, [*rows, chat("c", "C")])
    assert found.prompts == [["a", "A"], ["b"], ["c"]]
    assert not found.requests[0].template_kwargs["continue_final_message"]


NAMED = {"tool_choice": {"type": "function", "function": {"name": "f"}}}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("fields", "constraints"),
    [
        ({"tool_choice": "auto", "response_format": {"type": "text"}, "min_tokens": 0, "logit_bias": {}}, {}),
        ({"response_format": "markdown", "text": "a column"}, {}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tool_choice": "none", "tools": None}, {}),
        (NAMED, NAMED),
        ({"tool_choice": '{"type": "tool", "name": "f"}'}, NAMED),
        ({"function_call": {"name": "f"}}, NAMED),
        (FORMAT, FORMAT),
        ({"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}}, FORMAT),
        ({"extra_body": {"guided_regex": "a+"}}, {"structured_outputs": {"regex": "a+"}}),
        ({"ignore_eos": True}, {"ignore_eos": True}),
    ],
)
def test_constraints_hold_for_the_logged_request_alone(load, chat, fields, constraints):
    plain = chat("q1", "a1", "q2", tools=TOOLS)
    first, last = twice(load, [plain | fields]).requests
    assert (first.constraints, last.constraints) == ({}, constraints)
    if "tools" not in fields:
        assert (last.key == load([plain]).requests[1].key) == (not constraints)


def test_the_summary_counts_requests_by_what_they_use(load, chat):
    rows = [
        chat("a", "A", "b", tools=TOOLS, tool_choice="required", temperature=0.5, usage={"prompt_tokens": 4}),
        chat("c", reasoning_effort="low", temperature=0),
        chat("d", chat_template_kwargs={"enable_thinking": False}, tools=TOOLS, tool_choice="none"),
    ]
    counts = {"tools": 3, "thinking": 1, "sampling": 2, "constraints": 1, "token_counts": 1}
    assert load(rows).summary["requests_with"] == counts


def test_each_log_gives_its_count_of_prompt_tokens(load, chat):
    usage = {"input_tokens": 2, "cache_read_input_tokens": 30, "cache_creation_input_tokens": 10}
    asked = chat("q")["messages"]
    rows = [
        {"request": chat("q"), "response": reply("a") | {"usage": {"prompt_tokens": 42}}},
        {"request": chat("q"), "response": {"type": "message", "usage": usage}},
        {"call_type": "completion", "messages": asked, "prompt_tokens": "42"},
        {
            "type": "GENERATION",
            "traceId": "t",
            "input": asked,
            "usageDetails": {"input": 2, "input_cached": 40},
        },
        {"gen_ai.input.messages": asked, "gen_ai.usage.input_tokens": 42},
    ]
    for row in rows:
        assert load(load([row]).rows).requests[0].logged_prompt == 42


def test_redaction_leaves_no_ids_and_no_count_that_it_made_wrong(load, chat):
    rows = [chat(text, prompt_token_ids=[1, 2, 3]) for text in ("ann@example.com", "plain")]
    rows.append(chat("q", "To ann@example.com", structured_outputs={"choice": ["ann@example.com"]}, **OPEN))
    found = load(rows, redact=True)
    assert [request.logged_prompt for request in found.requests] == [None, 3, None]
    assert "ann@" not in repr(found.rows) and "prompt_token_ids" not in repr(found.rows)


@pytest.mark.parametrize("words", [1, 500])
def test_a_session_of_rendered_prompts_is_written_once_and_not_for_each_turn(load, words):
    rows, history = [], ""
    for turn in range(40):
        history += f"<|im_start|>user\n{turn} {'word ' * words}<|im_end|>\n<|im_start|>assistant\n"
        rows.append({"prompt": history + "<think>\n", "prompt_token_ids": list(range(len(history) // 4))})
        history += "Fine.<|im_end|>\n"
    found = twice(load, rows)
    assert [request.rendered for request in load(found.rows).requests] == [row["prompt"] for row in rows]
    assert len(json.dumps(found.rows)) < 5 * len(history) + 500 * len(rows)
