"""OpenTelemetry spans and log records, in OTLP JSON or with plain attributes.

The attributes are those of the GenAI conventions, old and new, of OpenInference, or of Vercel's AI SDK.
"""

import re

from eagle_train.traffic.bodies import logged_prompt
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.otlp import CUT, attribute, attributes_of, spans_of, typed_value
from eagle_train.traffic.formats.traced import Tracer
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import first, identifier, nested, nested_or_text, with_field_names

_NAMES = {
    "kind": "openinference.span.kind gen_ai.operation.name llm.request.type langfuse.observation.type",
    "input": "gen_ai.input.messages gen_ai.prompt llm.input_messages ai.prompt.messages",
    "prompts": "llm.prompts",
    "any_input": "langfuse.observation.input input.value",
    "output": "gen_ai.output.messages gen_ai.completion llm.output_messages ai.response.text",
    "any_output": "output.value langfuse.observation.output",
    "settings": "llm.invocation_parameters langfuse.observation.model.parameters gen_ai.request",
    "provider": "gen_ai.provider.name gen_ai.system llm.provider llm.system",
    "response_format": "langfuse.observation.metadata.response_format",
    "instructions": "gen_ai.system_instructions",
    "tools": "gen_ai.tool.definitions llm.request.functions llm.tools ai.prompt.tools",
    "tool_choice": "ai.prompt.toolChoice",
    "session": "gen_ai.conversation.id session.id",
    "model": "gen_ai.request.model llm.model_name ai.model.id langfuse.observation.model.name",
    "seen": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
}
"""For each part of a call, the attributes that may hold it."""
_NO_CALL = re.compile("tool|agent|workflow|chain|task|retriev|guardrail|evaluator|span|event|prompt|unknown")
_SETTINGS = "instructions", "tools", "tool_choice", "response_format", "name", "provider"
_MOST_NAME_PARTS = 500_000
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(\w+)\.message|choice)")


def _message(event: JsonObject) -> JsonObject | None:
    """Of an event or a log record that holds one message of a call, or one reply."""
    own = event | attributes_of(event.get("attributes"))
    name = own.get("event_name") or own.get("event.name") or own.get("name")
    if not (match := _MESSAGE_EVENT.fullmatch(str(name))):
        return None
    body = nested_or_text(typed_value(own.get("body")) or own.get("gen_ai.event.content"))
    body = body or {key: nested_or_text(own[key]) for key in ("message", "tool_calls") if key in own} | {
        key: own[key] for key in ("role", "content", "id") if key in own
    }
    body = body if isinstance(body, dict) else {"content": body}
    if match[1]:
        return {"role": match[1], "tool_call_id": body.get("id") if match[1] == "tool" else None} | body
    reply = body.get("message")
    return {"role": "assistant", "is_reply": True} | (
        reply if isinstance(reply, dict) else {"content": reply}
    )


def _choose_input(found: JsonObject, attributes: JsonObject) -> None:
    """OpenInference has the request as it was sent, beside a flat copy that leaves much out."""
    value = found["any_input"]
    sent, answer = nested_or_text(value), nested_or_text(found["any_output"])
    if isinstance(sent, dict) and sent.keys() & {"messages", "input"}:
        found["input"] = sent
    elif isinstance(sent, str) and sent.startswith(
        '{"'
    ):  # It was cut, and so was any text of the same length.
        flat = (
            each
            for name, each in attributes.items()
            if name.startswith("llm.input") and isinstance(each, str)
        )
        found["fault"] = "otel_cut" if any(len(each) == len(value) for each in flat) else None
    if not found["output"] or (isinstance(answer, dict) and "id" in answer):
        found["output"] = answer


def _parts(span: JsonObject) -> tuple[JsonObject | None, list[JsonObject]]:
    """The parts of the call, or None for a span of anything else, and the messages in its events."""
    attributes = {name.removeprefix("attributes."): value for name, value in span.items()}
    attributes |= attributes_of(span.get("attributes"))
    events = [with_field_names(event) for event in nested(attributes.get("events")) or ()]
    messages = list(filter(None, map(_message, events)))
    for event in events:
        attributes |= attributes_of(event.get("attributes"))
    if sum(name.count(".") for name in attributes) > _MOST_NAME_PARTS:
        raise Unusable("too_long")
    found = {
        part: next(filter(None, (attribute(attributes, name) for name in names.split())), None)
        for part, names in _NAMES.items()
    }
    kind = str(found["kind"] or "").lower()
    if _NO_CALL.search(kind) or not (
        kind or messages or found["input"] or found["settings"] or found["seen"]
    ):
        return None, []
    found |= {
        "name": span.get("name"),
        "raw": "text_completion" in kind or span.get("name") == "openai.completion",
    }
    if found["prompts"] and not found["input"]:
        prompts = [each["prompt"]["text"] if isinstance(each, dict) else each for each in found["prompts"]]
        found |= {"raw": True, "input": prompts}
    _choose_input(found, attributes)
    if "embed" in kind or "rerank" in kind:
        found["fault"] = "not_chat"
    elif attributes.get("error.type") or re.search(
        r"ERROR|'code': 2", str(first(span, "status", "status_code"))
    ):
        found["fault"] = "failed_request"
    elif (span.get("dropped_attributes_count") or found["input"] is CUT) and not isinstance(
        found["input"], dict
    ):
        found["fault"] = "otel_cut"
    return found, messages


class OpenTelemetry(Tracer):
    """Messages that are log records of their own are joined to their span by its id, across files."""

    name, cut, no_text = "opentelemetry", "otel_cut", "otel_no_text"
    signatures = (
        {"resource_spans"},
        {"resource_logs"},
        *({"attributes", name} for name in ("name", "trace_id", "span_id", "event_name")),
    )

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._parts, self._with_text, self._replies = sink.shelf(), sink.shelf(), 0

    def claims(self, fields: frozenset[str]) -> bool:
        is_flat = any(
            name.removeprefix("attributes.").startswith(("gen_ai.", "llm.input")) for name in fields
        )
        return (is_flat or super().claims(fields)) and fields.isdisjoint(
            ("messages", "prompt", "question", "conversations")
        )

    def read(self, row: Row, place: Place) -> None:
        is_export = "resource_spans" in row or "resource_logs" in row
        for span in spans_of(row) if is_export else [row]:
            with self.blaming(place):
                self._span(with_field_names(span), place)

    def _span(self, span: JsonObject, place: Place) -> None:
        ids = span | (nested(span.get("context")) or {})
        names = "trace_id", "span_id", "parent_span_id" if "parent_span_id" in ids else "parent_id"
        trace, own, parent = (str(ids.get(name) or "").removeprefix("0x") for name in names)
        key = own.strip("0") and f"{trace}/{own}"
        if message := _message(span):
            self._parts.put(key or f"{place.file.name}:{self._replies}", ({}, [message], place))
            self._replies += "is_reply" in message
            return
        found, messages = _parts(span)
        if found is None:
            if "body" in span:  # A collector ships a program's own log this way.
                self.sink.take(typed_value(span["body"]), place)
        elif key and not (messages or found["input"] or found["any_input"]):
            self._parts.put(key, (found | {"parent": f"{trace}/{parent}"}, [], place))
        else:
            self._with_text.put(key, None)
            self._call(found, messages, place)

    def _call(self, found: JsonObject, messages: list[JsonObject], place: Place) -> None:
        if found.get("fault"):
            raise Unusable(found["fault"])
        asked = [message for message in messages if "is_reply" not in message]
        if any(message["role"] != "assistant" and message.get("content") is None for message in asked):
            asked = []
        settings = with_field_names(nested(found.get("settings")) or {})
        settings |= {name: self.whole(found[name]) for name in _SETTINGS if found.get(name)}
        if schema := nested(settings.get("structured_output_schema")):
            settings["response_format"] = {"type": "json_schema", "schema": schema}
        self.emit_trace(
            found.get("input") or asked or found.get("any_input"),
            settings,
            found.get("output") or [message for message in messages if "is_reply" in message],
            place,
            raw=found.get("raw", False),
            session=identifier(found.get("session")),
            model=identifier(found.get("model")),
            seen=logged_prompt({"prompt_tokens": found.get("seen")}),
        )

    def end(self) -> None:
        for key, parts in self._parts.groups():
            messages = [message for _, its, _ in parts for message in its]
            for found in [found for found, _, _ in parts if found] or [{}]:
                # An SDK's own span, within one that has the text, is the same call.
                if messages or not any(self._with_text.get(each, 1) for each in (key, found["parent"])):
                    with self.blaming(parts[0][2]):
                        self._call(found, messages, parts[0][2])
        super().end()
