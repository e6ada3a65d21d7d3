"""What tracers record of a call: whatever the application or its framework passed, much of it in strings."""

from contextlib import suppress
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, JsonObject, Place
from eagle_train.traffic.formats.calls import PREFILLS, CallReader
from eagle_train.traffic.items import extend_turn
from eagle_train.traffic.messages import read_messages, system_prompt, unpacked
from eagle_train.traffic.parts import text_of
from eagle_train.traffic.skips import ROW_FAULTS, Unusable
from eagle_train.traffic.values import nested_or_text, with_field_names

_ECHOED = "instructions", "tools", "previous_response_id"
_NOT_SETTINGS = "system", "messages", "input", "prompt"
"""Among a tracer's parameters, `system` is the provider's name."""


def as_prompt(body: JsonObject) -> JsonObject:
    """Loggers wrap the prompt of a Completions request in a user's message, one for each of a batch."""
    if not isinstance(body.get("messages"), list):
        return body
    prompts = []
    for message in body["messages"]:
        fields = {"content": message} if isinstance(message, str) else unpacked(message)
        prompt = fields["content"] or fields.get("user")
        prompts.append(prompt if isinstance(prompt, list) and type(prompt[0]) is int else text_of(prompt))
    return body | {"messages": None, "prompt": prompts}


def _is_item(logged: Any) -> bool:
    return isinstance(logged, dict) and str(logged.get("type")).endswith(
        ("_call", "_call_output", "reasoning")
    )


def _opens_with(logged: list[Any], system: list[Message]) -> bool:
    with suppress(*ROW_FAULTS):
        return read_messages(logged[:1])[0] == system
    return False


def _with_messages(body: JsonObject, logged: list[Any]) -> JsonObject:
    if len(logged) == 1 and isinstance(logged[0], list) and not isinstance(logged[0][0], str):
        logged = logged[0]  # LangChain passes a batch of one.
    messages, tools = [], []
    for message in map(unpacked, logged):
        # Langfuse's LangChain callback and OpenLLMetry's events give the tools' definitions as messages.
        content = message["content"] if isinstance(message["content"], dict) else {}
        if content.keys() & {"function", "parameters", "input_schema", "tools"} and not message.get(
            "tool_call_id"
        ):
            tools += content.get("tools", [content])
        else:
            messages.append(message)
    return body | {
        "messages": system_prompt(body.get("instructions")) + messages,
        "tools": body.get("tools") or tools,
    }


class Tracer(CallReader):
    no_text = ""
    """The reason under which a call without its input is counted."""

    def emit(self, entry: Entry, place: Place, format_name: str = "") -> None:
        """Tracers give each Responses call a message of its own, and leave empty those that they cannot write."""
        logged, entry.messages = entry.messages, []
        for message in logged:
            if message["role"] == "user" and not message["content"]:
                raise Unusable(self.no_text)
            if "tool_calls" in message and not entry.context_only:
                extend_turn(entry.messages, message)
            else:
                entry.messages.append(message)
        super().emit(entry, place, format_name)

    def emit_trace(
        self, logged: Any, settings: JsonObject, output: Any, place: Place, *, raw: bool = False, **known: Any
    ) -> None:
        """`settings` has the call's parameters, and the `name` and `provider` that the tracer gave it."""
        logged, answer = nested_or_text(logged), nested_or_text(output)
        answer = answer if isinstance(answer, dict) else {}
        # The Responses API's answer repeats what it was asked with.
        body = {name: answer.get(name) for name in _ECHOED if answer.get("object") == "response"}
        body |= {
            name: value for name, value in settings.items() if name not in _NOT_SETTINGS and value is not None
        }
        if "anthropic" in f"{settings.get('provider')} {settings.get('name')}".lower():
            body |= PREFILLS
        if isinstance(logged, dict) and "model" in logged and logged.keys() & {"messages", "input"}:
            self.emit_call(body | logged, output, place, **known)  # The request's own body.
            return
        if isinstance(logged, dict) and logged.keys().isdisjoint(("role", "lc")):
            body |= with_field_names(logged.get("config") or {}) | with_field_names(logged)
            body["system"] = body.get("system") or body.get("system_instruction")
            logged = body.pop("messages", None) or body.pop("contents", None) or body.pop("prompt", None)
        logged = [logged] if isinstance(logged, dict) else self.whole(logged)
        system = system_prompt(body.get("instructions"))
        if system and isinstance(logged, list) and _opens_with(logged, system):
            del body["instructions"]
        if isinstance(logged, list) and (any(map(_is_item, logged)) or body.get("previous_response_id")):
            if not all(isinstance(each, dict) for each in logged):
                raise Unusable("missing_history")
            body["input"] = logged
        elif isinstance(logged, list) and logged and not isinstance(logged[0], str):
            body = _with_messages(body, logged)
        elif logged:
            body |= {"prompt": logged, "system": body.get("system") or body.get("instructions")}
        elif not body.get("input"):
            raise Unusable(self.no_text)
        # Langfuse's OpenAI wrapper has a bare string on both sides only for a Completions call.
        raw |= (
            settings.get("name") == "OpenAI-generation" and type(logged) is type(output) is str and not answer
        )
        raw |= answer.get("object") == "text_completion"
        self.emit_call(as_prompt(body) if raw else body, output, place, raw=raw, **known)
