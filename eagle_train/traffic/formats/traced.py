"""What tracers record of a call: whatever the application or its framework passed, much of it in strings."""

import re
from typing import Any

from eagle_train.traffic.entry import JsonObject, Place
from eagle_train.traffic.formats.calls import CallReader
from eagle_train.traffic.markers import loss
from eagle_train.traffic.messages import system_prompt, text_of, unpacked
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested_or_text, with_field_names

_CUT_JSON = re.compile(r"""\s*\[*\{\s*["']\w+["']: ?""")
_NOT_SETTINGS = "system", "messages", "input", "prompt"
"""Among a tracer's parameters, `system` is the provider's name."""


def as_prompt(body: JsonObject) -> JsonObject:
    """Loggers wrap the prompt of a Completions request in a user's message, one for each of a batch."""
    if not isinstance(body.get("messages"), list):
        return body
    prompts = [each if isinstance(each, str) else unpacked(each)["content"] for each in body["messages"]]
    are_ids = [isinstance(each, list) and all(type(token) is int for token in each) for each in prompts]
    prompts = [each if is_ids else text_of(each) for each, is_ids in zip(prompts, are_ids, strict=True)]
    return body | {"messages": None, "prompt": prompts}


def _is_item(logged: Any) -> bool:
    return isinstance(logged, dict) and str(logged.get("type")).endswith(
        ("_call", "_call_output", "reasoning")
    )


def _with_messages(body: JsonObject, logged: list[Any]) -> JsonObject:
    if len(logged) == 1 and isinstance(logged[0], list) and not isinstance(logged[0][0], str):
        logged = logged[0]  # LangChain passes a batch of one.
    messages, tools = [], []
    for message in map(unpacked, logged):
        # Langfuse's LangChain callback appends each tool's definition as a message.
        tool = message["content"] if message.get("role") == "tool" and not message.get("tool_call_id") else 0
        if isinstance(tool, dict) and tool.keys() & {"function", "parameters", "input_schema"}:
            tools.append(tool)
        else:
            messages.append(message)
    system = system_prompt(body.get("instructions"))
    if system and messages and text_of(messages[0].get("content")) == system[0]["content"]:
        system = []
    return body | {"messages": system + messages, "tools": body.get("tools") or tools}


class Tracer(CallReader):
    no_text = ""
    """The reason under which a call without its input is counted."""

    def emit_trace(
        self, logged: Any, settings: JsonObject, output: Any, place: Place, *, raw: bool = False, **known: Any
    ) -> None:
        body = {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
        logged, answer = nested_or_text(logged), nested_or_text(output)
        if (
            isinstance(answer, dict) and answer.get("object") == "response"
        ):  # It repeats what it was asked with.
            body = {
                name: answer.get(name) for name in ("instructions", "tools", "previous_response_id")
            } | body
        if isinstance(logged, dict) and logged.keys().isdisjoint(("role", "lc")):
            body |= with_field_names(logged.get("config") or {}) | with_field_names(logged)
            body["system"] = body.get("system") or body.get("system_instruction")
            logged = body.pop("messages", None) or body.pop("contents", None) or body.pop("prompt", None)
        if isinstance(logged, str) and _CUT_JSON.match(logged) and nested_or_text(logged) is logged:
            raise Unusable(loss([logged], self.cut) or self.cut)
        if isinstance(logged, dict):
            logged = [logged]
        if isinstance(logged, list) and (any(map(_is_item, logged)) or body.get("previous_response_id")):
            body["input"] = logged
        elif isinstance(logged, list) and logged and not isinstance(logged[0], str):
            body = _with_messages(body, logged)
        elif logged:
            body |= {"prompt": logged, "system": body.get("system") or body.get("instructions")}
        elif not body.get("input"):
            raise Unusable(self.no_text)
        raw = raw or (isinstance(answer, dict) and answer.get("object") == "text_completion")
        self.emit_call(as_prompt(body) if raw else body, output, place, raw=raw, **known)
