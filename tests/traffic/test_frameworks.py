"""One call with a tool, as each framework and tracer writes it."""

import json

import pytest

from eagle_train.records import Sampling

SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Counts.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"sku": "B2"}
CALL = {"id": "c7", "type": "function", "function": {"name": "stock", "arguments": ARGUMENTS}}
SENT = CALL | {"function": {"name": "stock", "arguments": json.dumps(ARGUMENTS)}}
HISTORY = SYSTEM, USER, CALLED, RESULT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is B2 in stock?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3 left", "tool_call_id": "c7"},
]
USE = {"type": "tool_use", "id": "c7", "name": "stock", "input": ARGUMENTS}
CHAINED = {"name": "stock", "args": ARGUMENTS, "id": "c7", "type": "tool_call"}
LANGCHAIN = [
    ("system", {"content": "Be brief."}),
    ("human", {"content": "Is B2 in stock?", "id": "m1", "name": None}),
    ("ai", {"content": [USE], "tool_calls": [CHAINED], "response_metadata": {"model_name": "m"}}),
    ("tool", {"content": "3 left", "tool_call_id": "c7", "status": "success"}),
]
CLASSES = {"system": "SystemMessage", "human": "HumanMessage", "ai": "AIMessageChunk", "tool": "ToolMessage"}
SHAPES = {
    "langchain": [{"type": kind, **fields} for kind, fields in LANGCHAIN],
    "langchain dicts": [{"type": kind, "data": fields} for kind, fields in LANGCHAIN],
    "langchain dumps": [
        {"lc": 1, "type": "constructor", "id": ["langchain", CLASSES[kind]], "kwargs": fields}
        for kind, fields in LANGCHAIN
    ],
    "langchain callback": [
        ["system", "Be brief."],
        USER,
        {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [SENT], "refusal": None}},
        {"role": "stock", "content": "3 left", "additional_kwargs": {"tool_call_id": "c7"}},
    ],
    "vercel": [
        SYSTEM,
        {"role": "user", "content": [{"type": "text", "text": "Is B2 in stock?"}]},
        {
            "role": "assistant",
            "content": [{"type": "tool-call", "toolCallId": "c7", "toolName": "stock", "input": ARGUMENTS}],
        },
        {
            "role": "tool",
            "content": [
                {"type": "tool-result", "toolCallId": "c7", "output": {"type": "text", "value": "3 left"}}
            ],
        },
    ],
    "gemini": [
        SYSTEM,
        {"role": "user", "parts": [{"text": "Is B2 in stock?", "inline_data": None}]},
        {"role": "model", "parts": [{"functionCall": {"id": "c7", "name": "stock", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"id": "c7", "response": {"output": "3 left"}}}]},
    ],
    "bedrock": [
        SYSTEM,
        {"role": "user", "content": [{"text": "Is B2 in stock?"}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "c7", "name": "stock", "input": ARGUMENTS}}],
        },
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c7", "content": [{"text": "3 left"}]}}]},
    ],
    "conventions": [
        {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
        {"role": "user", "parts": [{"type": "text", "content": "Is B2 in stock?"}]},
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "c7", "name": "stock", "arguments": ARGUMENTS}],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c7", "response": "3 left"}]},
    ],
    "values": [
        {"role": "system", "content": [{"type": "text", "value": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "value": "Is B2 in stock?"}], "loss_weight": 0},
        {
            "role": "assistant",
            "content": [{"type": "tool_call", "value": json.dumps(SENT["function"] | {"id": "c7"})}],
        },
        {"role": "tool", "content": [{"type": "text", "value": "3 left"}]},
    ],
}


def generation(logged, **fields):
    return {"type": "GENERATION", "traceId": "t", "input": logged, **fields}


def span(attributes, **fields):
    return {"name": "call", "attributes": attributes, **fields}


def flattened(value, name):
    if isinstance(value, str | int | float):
        return {name: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for part, inner in pairs for key, leaf in flattened(inner, f"{name}.{part}").items()}


HOLDERS = {
    "chat": lambda messages: {"messages": messages, "tools": [TOOL]},
    "litellm": lambda messages: {
        "call_type": "completion",
        "messages": messages,
        "model_parameters": {"tools": [TOOL]},
    },
    "langfuse": lambda messages: generation(json.dumps([[*messages, {"role": "tool", "content": TOOL}]])),
    "opentelemetry": lambda messages: span(
        {"gen_ai.input.messages": json.dumps(messages), "gen_ai.tool.definitions": json.dumps([FUNCTION])}
    ),
}


def assert_whole(found):
    assert [(r.messages, r.tools) for r in found.requests] == [(HISTORY[:2], [TOOL]), (HISTORY, [TOOL])]
    assert found.skipped == {}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_in_each_log(load, shape, holder):
    assert_whole(load([HOLDERS[holder](SHAPES[shape])]))


INFERENCE = [
    {"message": SYSTEM},
    {
        "message": {
            "role": "user",
            "contents": [{"message_content": {"type": "text", "text": USER["content"]}}],
        }
    },
    {"message": {"role": "assistant", "tool_calls": [{"tool_call": SENT}]}},
    {"message": RESULT},
]
LLM = {"input_messages": INFERENCE, "tools": [{"tool": {"json_schema": json.dumps(TOOL)}}]}
BLOCKS = [
    USER,
    {"role": "assistant", "content": json.dumps([USE])},
    {
        "role": "user",
        "content": json.dumps([{"type": "tool_result", "tool_use_id": "c7", "content": "3 left"}]),
    },
]
ITEMS = [
    USER,
    {"type": "function_call", "call_id": "c7", **SENT["function"]},
    {"type": "function_call_output", "call_id": "c7", "output": "3 left"},
]
TRACES = {
    "openinference": span(flattened(LLM, "llm") | {"openinference.span.kind": "LLM"}),
    "phoenix": span({"llm": LLM}),
    "phoenix's table": {
        "attributes.llm.input_messages": [flattened(each["message"], "message") for each in INFERENCE],
        "attributes.llm.tools": [{"tool.json_schema": json.dumps(TOOL)}],
    },
    "only the input's value": span(
        {"openinference.span.kind": "LLM", "input.value": json.dumps({"messages": HISTORY, "tools": [TOOL]})}
    ),
    "blocks in strings": span(
        flattened(BLOCKS, "gen_ai.prompt")
        | flattened([FUNCTION | {"parameters": json.dumps(SCHEMA)}], "llm.request.functions")
        | {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "Be brief."}]),
            "gen_ai.system": "x",
        }
    ),
    "vercel": span(
        {
            "ai.prompt.messages": json.dumps(SHAPES["vercel"]),
            "ai.prompt.tools": [
                json.dumps({"name": "stock", "description": "Counts.", "inputSchema": SCHEMA})
            ],
        }
    ),
    "agents": generation(
        ITEMS, output={"object": "response", "instructions": "Be brief.", "tools": [FUNCTION], "output": []}
    ),
    "instructions twice": generation(
        [SYSTEM, *ITEMS], modelParameters={"instructions": "Be brief.", "tools": [TOOL]}
    ),
    "google's kit": generation(
        {
            "contents": SHAPES["gemini"][1:],
            "config": {"system_instruction": "Be brief.", "tools": [{"function_declarations": [FUNCTION]}]},
        },
        modelParameters={"system": "gcp.vertex.agent"},
    ),
    "a trace": {
        "id": "t",
        "timestamp": "2026",
        "input": "the application's own",
        "observations": [
            {"type": "SPAN", "input": "a step"},
            generation(HISTORY, metadata={"tools": [TOOL]}),
        ],
    },
}


@pytest.mark.parametrize("name", TRACES)
def test_each_tracers_own_layout(load, name):
    assert_whole(load([TRACES[name]]))


def events(span_id):
    bodies = [
        ("system", {"content": "Be brief."}),
        ("user", {"content": USER["content"]}),
        ("assistant", {"tool_calls": [SENT]}),
        ("tool", {"id": "c7", "content": "3 left"}),
    ]
    named = [(f"gen_ai.{role}.message", body) for role, body in bodies]
    named.append(("gen_ai.choice", {"index": 0, "message": {"content": "Yes."}}))
    return [{"span_id": span_id, "attributes": {"event.name": name}, "body": body} for name, body in named]


def test_messages_in_log_records_find_their_span_in_another_file(load):
    settings = {"gen_ai.request.temperature": 0.3, "gen_ai.tool.definitions": [TOOL]}
    silent = [{"span_id": "b2", "attributes": {"event.name": "gen_ai.user.message"}, "body": {}}]
    spans = [span(settings, context={"span_id": f"0x{name}"}) for name in ("a1", "b2")]
    found = load(events("a1") + silent, spans)
    assert [(r.messages, r.tools, r.sampling) for r in found.requests][-1] == (HISTORY, [TOOL], Sampling(0.3))
    assert (found.texts[0][-1], found.skipped) == ("Yes.", {"otel_no_text": 1})
    inside = [
        {
            "name": each["attributes"]["event.name"],
            "attributes": {"gen_ai.event.content": json.dumps(each["body"])},
        }
        for each in events("")
    ]
    assert_whole(load([span(settings, events=inside)]))


def test_every_span_of_a_model_is_used_or_counted_and_no_other(load):
    kinds = [{"openinference.span.kind": kind, "input.value": "q"} for kind in ("CHAIN", "TOOL", "EMBEDDING")]
    spans = [
        *map(span, kinds),
        span({"openinference.span.kind": "LLM"}),
        span({"gen_ai.operation.name": "embeddings"}),
        span({"gen_ai.tool.name": "stock"}),
        span({"http.method": "POST"}),
        span({"gen_ai.prompt": "failed"}, status={"code": 2}),
        span(
            flattened(
                [{"message": {"role": "user", "contents": [{"message_content": {"type": "image"}}]}}],
                "llm.input_messages",
            )
        ),
        span({"gen_ai.prompt": "q"}),
    ]
    found = load([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
    assert found.skipped == {"not_chat": 2, "otel_no_text": 1, "failed_request": 1, "images": 1}
    assert (found.prompts, found.summary["rows"]) == ([["q"]], {"found": 6, "used": 1})


def test_json_that_a_user_or_a_tool_wrote_stays_text(load, chat):
    blocks, data = (
        json.dumps([{"type": "text", "text": "x"}]),
        json.dumps([{"type": "forecast", "text": "rain"}]),
    )
    rows = [chat(blocks), generation([USER, {"role": "tool", "content": data}])]
    assert load(rows).prompts == [[blocks], [USER["content"], data]]


def test_settings_that_tracers_write_for_unset(load):
    settings = {"maxTokens": -1, "stop": '{"arrayValue":{}}', "seed": '{"intValue":"4"}', "system": "openai"}
    (request,) = load([generation([USER], modelParameters=settings)]).requests
    assert (request.messages, request.sampling) == ([USER], Sampling(seed=4))


def test_the_request_as_it_was_sent_wins_over_a_flat_copy_unless_it_was_cut(load):
    def traced(text, limit=None, **body):
        sent = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **body})[:limit]
        flat = flattened([{"message": {"role": "user", "content": text[:limit]}}], "llm.input_messages")
        return span(flat | {"openinference.span.kind": "LLM", "input.value": sent})

    blocks = json.dumps([{"type": "text", "text": "as a user typed it"}])
    found = load([traced(blocks, tools=[TOOL]), traced("x" * 99, 80), traced("y" * 79, 80)])
    assert [(r.messages[0]["content"], r.tools) for r in found.requests] == [
        (blocks, [TOOL]),
        ("y" * 79, None),
    ]
    assert found.lines == {"otel_cut": [2]}


def test_calls_that_a_tracer_split_or_wrote_as_text_are_one_turn(load):
    other = USE | {"id": "c8"}
    texts = [{"type": "text", "content": text} for text in ("Wait.", json.dumps(USE), json.dumps(other))]
    split = [
        {"role": "assistant", "content": "Wait.", "tool_calls": [SENT]},
        {"role": "assistant", "content": [other]},
    ]
    for turn in (split, [{"role": "assistant", "parts": [*texts, USE, other]}]):
        said = load([span({"gen_ai.input.messages": [USER, *turn, RESULT]})]).requests[1].messages
        assert said[1:] == [CALLED | {"content": "Wait.", "tool_calls": [CALL, CALL | {"id": "c8"}]}, RESULT]


def test_a_call_within_another_counts_once(load):
    spans = [
        span({"gen_ai.operation.name": "chat"}, spanId="b", parentSpanId="a"),
        span({"gen_ai.prompt": "q"}, spanId="a"),
    ]
    assert load(spans).summary["rows"] == {"found": 1, "used": 1}
    inner = generation(
        [USER], name="ai.generateText.doGenerate", parentObservationId="1", metadata={"tools": [TOOL]}
    )
    found = load([generation({"prompt": USER["content"]}, name="ai.generateText", id="1"), inner])
    assert ([request.tools for request in found.requests], found.lines) == ([[TOOL]], {"duplicate": [1]})


def test_a_frameworks_record_of_a_reply_is_not_its_text(load):
    outputs = {
        "a": {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}], "usage_metadata": {}},
        "b": [{"toolCallId": "c7", "toolName": "stock"}],
        "c": {"city": "Oslo"},
    }
    found = load([generation(text, output=json.dumps(output)) for text, output in outputs.items()])
    assert found.texts == [["a", "A"], ["b"], ["c", '{"city": "Oslo"}']]


def test_inputs_that_a_tracer_could_not_write_are_counted(load):
    rows = [
        span({"gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text"}]}]}),
        span({"gen_ai.prompt": "q", "gen_ai.system_instructions": '[{"type": "text", "content": "Be br'}),
        generation("<not serializable object of type: Prompt>"),
        generation([{"role": "user", "content": "See @@@langfuseMedia:type=image/png|id=1@@@"}]),
        generation('{"name": "Ada"} is this valid?'),
    ]
    found = load(rows)
    assert found.lines == {"otel_no_text": [1], "otel_cut": [2], "langfuse_no_text": [3], "images": [4]}
    assert found.prompts == [['{"name": "Ada"} is this valid?']]
