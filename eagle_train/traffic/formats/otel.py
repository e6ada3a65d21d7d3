"""OpenTelemetry GenAI spans and log records, in OTLP JSON or with plain attributes."""

from collections.abc import Iterator
from typing import Any

from eagle_train.traffic.bodies import from_body
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested, nested_or_text, with_field_names

_PREFIX = "gen_ai."
_CHAT_OPERATIONS = ("chat", "text_completion", "generate_content")


def _value(typed: JsonObject) -> Any:
    if not typed:
        return None
    kind, value = next(iter(with_field_names(typed).items()))
    if kind == "array_value":
        return [_value(element) for element in value.get("values", ())]
    if kind == "kvlist_value":
        return _attributes(value.get("values"))
    return int(value or 0) if kind == "int_value" else value


def _attributes(logged: Any) -> JsonObject:
    logged = nested(logged) or {}
    return (
        logged
        if isinstance(logged, dict)
        else {pair["key"]: _value(pair.get("value", {})) for pair in logged}
    )


def _spans(row: Row) -> Iterator[JsonObject]:
    for outer, inner, leaves in (
        ("resource_spans", "scope_spans", "spans"),
        ("resource_logs", "scope_logs", "log_records"),
    ):
        for resource in row.get(outer) or ():
            for scope in with_field_names(resource).get(inner, ()):
                yield from with_field_names(scope).get(leaves, ())


def _numbered(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """Older emitters flatten a list of objects into `prefix.0.role`, `prefix.0.content` and so on."""
    objects: dict[int, JsonObject] = {}
    for name, value in attributes.items():
        number, _, field = name.removeprefix(f"{prefix}.").partition(".")
        if name.startswith(f"{prefix}.") and number.isdigit():
            objects.setdefault(int(number), {})[field] = value
    return [
        {"content": None, **element, "tool_calls": _numbered(element, "tool_calls")}
        for _, element in sorted(objects.items())
    ]


class OpenTelemetry(Reader):
    name = "opentelemetry"
    signatures = ({"resource_spans"}, {"resource_logs"}, {"attributes", "name"}, {"attributes", "trace_id"})

    def claims(self, fields: frozenset[str]) -> bool:
        is_span = super().claims(fields) and fields.isdisjoint(("messages", "prompt"))
        return is_span or any(name.startswith(_PREFIX) for name in fields)

    def read(self, row: Row, place: Place) -> None:
        is_export = "resource_spans" in row or "resource_logs" in row
        for span in _spans(row) if is_export else [row]:
            with self.blaming(place):
                self._span(span, place)

    def _span(self, span: JsonObject, place: Place) -> None:
        everything = span | _attributes(span.get("attributes"))
        for event in span.get("events") or ():
            everything |= _attributes(event.get("attributes"))
        found = {
            name.removeprefix(_PREFIX): value
            for name, value in everything.items()
            if name.startswith(_PREFIX)
        }
        if not found or (found.get("operation.name") or "chat") not in _CHAT_OPERATIONS:
            return
        if everything.get("error.type"):
            raise Unusable("failed_request")
        request = (
            nested(found.get("input.messages"))
            or nested_or_text(found.get("prompt"))
            or _numbered(found, "prompt")
        )
        if not request:
            raise Unusable("otel_no_text")
        body = {
            name.removeprefix("request."): value
            for name, value in found.items()
            if name.startswith("request.")
        }
        system = nested_or_text(found.get("system_instructions"))
        body |= {
            "prompt" if isinstance(request, str) else "messages": request,
            "system": system,
            "tools": found.get("tool.definitions") or _numbered(everything, "llm.request.functions"),
            "session_id": found.get("conversation.id") or everything.get("session.id"),
        }
        reply = found.get("output.messages") or found.get("completion") or _numbered(found, "completion")
        self.emit(from_body(body, reply), place)
