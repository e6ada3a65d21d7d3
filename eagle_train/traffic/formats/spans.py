"""Where a span keeps the parts of a call, by the GenAI conventions, old and new, OpenInference or Vercel's SDK."""

import re

from eagle_train.traffic.entry import JsonObject
from eagle_train.traffic.formats.otlp import CUT, attribute, decoded, typed_value
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import first, nested, nested_or_text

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
_MOST_NAME_PARTS = 500_000
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(\w+)\.message|choice)")


def event_message(event: JsonObject) -> JsonObject | None:
    """Of a `decoded` event or log record that holds one message of a call, or one reply."""
    own = event | event["attributes"]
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
    elif isinstance(sent, str) and sent.startswith('{"'):
        # It was cut, and so was any text of the same length.
        flat = (
            each
            for name, each in attributes.items()
            if name.startswith("llm.input") and isinstance(each, str)
        )
        found["fault"] = "otel_cut" if any(len(each) == len(value) for each in flat) else None
    if not found["output"] or (isinstance(answer, dict) and "id" in answer):
        found["output"] = answer


def call_parts(span: JsonObject) -> tuple[JsonObject | None, list[JsonObject]]:
    """The parts of a `decoded` span's call, or None for any other span, and the messages in its events."""
    attributes = {name.removeprefix("attributes."): value for name, value in span.items()}
    attributes |= span["attributes"]
    events = [decoded(event) for event in nested(attributes.get("events")) or ()]
    messages = list(filter(None, map(event_message, events)))
    for event in events:
        attributes |= event["attributes"]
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
