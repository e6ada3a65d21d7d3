"""OpenTelemetry spans and log records, in OTLP JSON or with plain attributes."""

from eagle_train.traffic.bodies import logged_prompt
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.otlp import decoded, spans_of, typed_value
from eagle_train.traffic.formats.spans import call_parts, event_message
from eagle_train.traffic.formats.traced import Tracer
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.times import dated
from eagle_train.traffic.values import identifier, nested, with_field_names

_SETTINGS = "instructions", "tools", "tool_choice", "response_format", "name", "provider"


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
                self._span(decoded(span), dated(place, span))

    def _span(self, span: JsonObject, place: Place) -> None:
        ids = span | (nested(span.get("context")) or {})
        names = "trace_id", "span_id", "parent_span_id" if "parent_span_id" in ids else "parent_id"
        trace, own, parent = (str(ids.get(name) or "").removeprefix("0x") for name in names)
        key = own.strip("0") and f"{trace}/{own}"
        if message := event_message(span):
            self._parts.put(key or f"{place.file.name}:{self._replies}", ({}, [message], place))
            self._replies += "is_reply" in message
            return
        found, messages = call_parts(span)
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
