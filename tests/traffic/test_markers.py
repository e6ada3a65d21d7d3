"""Text that a logger replaced is no prompt. Text that only looks like that is."""

import json

import pytest

from eagle_train.errors import InputError


def span(messages):
    flat = {
        f"gen_ai.prompt.{at}.{key}": value for at, each in enumerate(messages) for key, value in each.items()
    }
    return {"name": "chat", "attributes": flat}


LOGGERS = {
    "litellm_cut": lambda messages: {"call_type": "acompletion", "messages": messages},
    "langfuse_cut": lambda messages: {"type": "GENERATION", "traceId": "t", "input": json.dumps(messages)},
    "otel_cut": span,
    "logger_cut": lambda messages: {"request": {"messages": messages}},
}
OTHERS = {
    "chat": lambda messages: {"messages": messages},
    "batch": lambda messages: {"custom_id": messages[0]["content"], "body": {"messages": messages}},
    "sharegpt": lambda messages: {
        "conversations": [{"from": m["role"], "value": m["content"]} for m in messages]
    },
}


def asked(text, role="user"):
    return [{"role": "user", "content": "Hi"}] * (role != "user") + [{"role": role, "content": text}]


@pytest.mark.parametrize("write", [*LOGGERS.values(), *OTHERS.values()], ids=[*LOGGERS, *OTHERS])
@pytest.mark.parametrize(
    ("text", "reason", "setting"),
    [
        ("redacted-by-litellm", "litellm_redacted", "turn_off_message_logging"),
        ("A... (litellm_truncated skipped 9 chars) ...Z", "litellm_cut", "MAX_STRING_LENGTH_PROMPT_IN_DB"),
        ("<truncated due to size exceeding limit>", "langfuse_cut", "LANGFUSE_MAX_EVENT_SIZE_BYTES"),
        ("__REDACTED__", "openinference_redacted", "OPENINFERENCE_HIDE_INPUTS"),
        ("[REDACTED]", "logger_redacted", "masking"),
        ("<fully masked due to failed mask function>", "logger_redacted", "masking"),
        ("[Scrubbed due to 'password']", "logger_redacted", "scrubbing"),
        ("[Filtered]", "logger_redacted", "scrubber"),
    ],
)
def test_a_mark_is_known_in_any_log_and_its_setting_is_named(load, write, text, reason, setting):
    if reason == "logger_redacted" and write in OTHERS.values():  # A tool or a person may have written it.
        found = load([write(asked(text)), write(asked(text, "tool"))])
        assert found.prompts == [[text], ["Hi", text]][text == "[REDACTED]" :]
        return
    for role in ("user", "tool"):
        found = load([write(asked("Fine")), write(asked(text, role))])
        assert (found.prompts, found.lines) == ([["Fine"]], {reason: [2]})
    with pytest.raises(InputError, match=setting):
        load([write(asked(text))])


@pytest.mark.parametrize(
    "ending", ["...[truncated]", "… <truncated 80 bytes>", " [TRUNCATED]", "... truncated"]
)
@pytest.mark.parametrize("reason", LOGGERS)
def test_a_nameless_mark_is_the_loggers_except_in_a_tools_result(load, reason, ending):
    write, text = LOGGERS[reason], "The report says" + ending
    found = load([write(asked(text)), write(asked(text, "tool")), OTHERS["chat"](asked("Pasted: " + text))])
    assert (found.prompts, found.lines) == ([["Hi", text], ["Pasted: " + text]], {reason: [1]})


@pytest.mark.parametrize("write", LOGGERS.values(), ids=LOGGERS)
def test_a_prompt_may_speak_of_such_things(load, write):
    texts = [
        "Why do my logs say redacted-by-litellm?",
        "Write to [REDACTED] about the truncated file.",
        "Is the output truncated?",
        "[Masked language models] are what?",
        "Is a cone with its tip cut off (a truncated cone)",
        "*Filtered coffee is best*",
    ]
    found = load([write(asked(text)) for text in texts])
    assert (found.prompts, found.skipped) == ([[text] for text in texts], {})


def test_what_an_engine_logged_was_seen(load):
    line = f"Request 1 JSON body: {json.dumps({'messages': asked('[REDACTED]')})}\n"
    assert load(line, suffix=".log").prompts == [["[REDACTED]"]]


def test_marks_in_arguments_instructions_and_replies(load, chat):
    call = {
        "id": "c",
        "function": {"name": "f", "arguments": '{"a": "x... (litellm_truncated skipped 9 chars) ...'},
    }
    rows = [
        {
            "messages": [
                *asked("q"),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "r"},
            ]
        },
        {"input": "q", "instructions": "redacted-by-litellm"},
        {"request": chat("kept"), "response": {"role": "assistant", "content": "redacted-by-litellm"}},
    ]
    found = load(rows, keep_replies=True)
    assert (found.texts, found.lines) == ([["kept"]], {"litellm_cut": [1], "litellm_redacted": [2]})


def test_cuts_without_a_mark(load, chat):
    whole = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "A long question"}]}])
    later = {key: value for key, value in span(asked("a", "tool") * 2)["attributes"].items() if key[14] > "1"}
    rows = [
        {"name": "chat", "attributes": {"gen_ai.input.messages": whole[:-12]}},
        {"name": "chat", "attributes": later},
        span(asked("q")) | {"droppedAttributesCount": 4},
        {"type": "GENERATION", "traceId": "t", "input": whole[:-12]},
        {"call_type": "completion", "messages": whole[:-12]},
        {"request": json.dumps(chat("A long question"))[:-12]},
    ]
    found = load([*rows, chat("Fine")])
    assert found.lines == {"otel_cut": [1, 2, 3], "langfuse_cut": [4], "litellm_cut": [5], "logger_cut": [6]}
