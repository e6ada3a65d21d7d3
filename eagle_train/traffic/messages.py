"""Messages and tools in any dialect, as chat templates want them."""

import json
from collections.abc import Iterable
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import (
    encode,
    field_name,
    first,
    nested,
    nested_or_text,
    parse_exactly,
    with_field_names,
)

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "ai", "model", "bot", "agent", "chatgpt", "bard", "bing"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_TEXT_PARTS = {"text", "input_text", "output_text", "refusal"}
_THOUGHTS = {"thinking", "reasoning", "redacted_thinking"}
_CALLS = {"tool_use", "tool_call", "function_call"}
_RESULTS = {"tool_result", "tool_call_response", "function_response"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "blob", "uri", "inline_data", "binary")
_BILLING_HEADER = "x-anthropic-billing-header"
"""vLLM drops this system text before it renders a prompt."""


def as_keyed(message: Message) -> Message:
    """Only a template tells a developer message from a system one. Keys, folding and splits do not."""
    return message | {"role": "system"} if message["role"] == "developer" else message


def gist(message: Message) -> bytes:
    """What stays the same when a client sends a reply back: not its reasoning, spacing or call ids."""
    text: bytes = message["content"].rpartition("</think>")[2].strip().encode()
    if "tool_calls" in message:
        return text + encode([call["function"] for call in message["tool_calls"]])
    return text


def positions(messages: list[Message], role: str) -> tuple[int, ...]:
    return tuple(at for at, message in enumerate(messages) if message["role"] == role)


def tool_call(name: Any, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    """Arguments that are not an object become an empty one, as in vLLM."""
    if not isinstance(name, str):
        raise Unusable("bad_shape")
    if isinstance(arguments, str):
        try:
            arguments = parse_exactly(arguments)
        except Unusable:
            arguments = None
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": str(call_id) if call_id else None, "type": "function", "function": function}


def tool_result(content: Any, call_id: Any = None) -> Message:
    if isinstance(content, (dict, list)) and not _is_parts(content, _TEXT_PARTS):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": "tool", "content": text_of(content), "tool_call_id": str(call_id) if call_id else None}


def assistant(
    content: str, reasoning: str | None = None, calls: list[dict[str, Any]] | None = None
) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _is_media(kind: str) -> bool:
    return any(word in kind for word in _MEDIA_WORDS)


def _typed(part: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A part's kind and its fields. Gemini and Bedrock name the kind by the field that holds the others."""
    part = with_field_names(part | part.get("message_content", {}))
    if kind := part.get("type"):
        return field_name(str(kind)), part
    if kind := next((name for name in (*_CALLS, *_RESULTS) if isinstance(part.get(name), dict)), None):
        return kind, with_field_names(part[kind])
    if part.get("text") is not None:
        return "thinking" if part.get("thought") else "text", part
    return next(filter(_is_media, part), ""), part


def _is_parts(content: Any, kinds: set[str]) -> bool:
    """A tool's own JSON may have a `text` or a `file` too."""
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and ((kind := _typed(part)[0]) in kinds or _is_media(kind))
        and ("type" in part or (len(part) == 1 and not _is_media(kind)))
        for part in content
    )


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind, part = _typed(part)
    if kind not in _TEXT_PARTS:
        raise Unusable("images" if _is_media(kind) else "unsupported_content")
    if len(part) > 1 and part.keys().isdisjoint(("text", "content", "value", "refusal")):
        raise Unusable("bad_shape")
    return text_of(part.get("text") or part.get("content") or part.get("value") or part.get("refusal"))


def text_of(content: Any) -> str:
    """Text parts are joined by a newline, as in vLLM."""
    if isinstance(content, str):
        return content
    if content is None:
        return ""
    if isinstance(content, int | float):
        return json.dumps(content)
    return "\n".join(map(_part_text, content if isinstance(content, list) else [content]))


def system_prompt(content: Any) -> list[Message]:
    """A system prompt that was given beside the messages, as a list of one message or none."""
    if isinstance(content, dict):
        content = content.get("parts", content)
    parts = map(text_of, content if isinstance(content, list) else [content])
    text = "".join(part for part in parts if not part.startswith(_BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _call(logged: Any) -> dict[str, Any]:
    if type(logged) is dict and "id" in logged and "arguments" in (function := logged.get("function") or ()):
        return tool_call(function["name"], function["arguments"], logged["id"])
    call = with_field_names(nested(logged))
    call = nested(first(call, "tool_call", "value")) or call
    function = call.get("function") or call
    arguments = first(call | function, "arguments", "input", "args")
    call_id = first(call, "call_id", "tool_call_id", "tool_use_id", "id")
    return tool_call(first(function, "name", "tool_name"), arguments, call_id)


def _result(kind: str, part: dict[str, Any]) -> Message:
    answer = first(part, "content", "response", "result", "output", "value")
    if isinstance(answer, dict) and "output" in part and answer.keys() == {"type", "value"}:  # Vercel's
        answer = answer["value"]
    elif isinstance(answer, dict) and kind == "function_response" and answer.keys() == {"output"}:
        answer = answer["output"]
    return tool_result(answer, first(part, "tool_use_id", "tool_call_id", "id"))


def _sort_parts(content: Any, role: str) -> tuple[list[str], str, list[dict[str, Any]], list[Message]]:
    """Text, reasoning, calls and results: most frameworks keep them all among the parts."""
    texts, reasoning, calls, results = [], "", [], []
    for part in content if isinstance(content, list) else [content]:
        kind, fields = _typed(part) if isinstance(part, dict) else ("text", {})
        if kind in _THOUGHTS:
            reasoning += text_of(first(fields, "thinking", "reasoning", "content", "text", "value"))
        elif kind in _CALLS:
            calls.append(_call(fields))
        elif kind in _RESULTS:
            results.append(_result(kind, fields))
        elif role == "tool" and isinstance(part, dict | list) and not _is_parts([part], _TEXT_PARTS):
            texts.append(json.dumps(part, ensure_ascii=False))
        elif part is not None:
            texts.append(text_of(part))
    return texts, reasoning, calls, results


def _flat(raw: Any) -> dict[str, Any]:
    """A message out of what LangChain and OpenInference put around it."""
    if isinstance(raw, list):
        role, content = raw
        return {"role": role, "content": content}
    if "lc" in raw:
        raw = raw["kwargs"] | {"type": raw["id"][-1]}
    elif "role" not in raw and isinstance(inner := raw.get("data", raw.get("message")), dict):
        raw = {"type": raw.get("type"), "content": None} | inner
    raw = raw if "role" in raw and "content" in raw and len(raw) == 2 else with_field_names(raw)
    if "role" not in raw and str(raw.get("type")).lower().startswith(
        "tool"
    ):  # LangChain sends no tool's name.
        raw = raw | {"name": None}
    more = raw.get("additional_kwargs")
    return raw | {name: value for name, value in more.items() if not raw.get(name)} if more else raw


def _block(part: Any) -> Any:
    """OpenLLMetry writes a block that it does not know as a text part."""
    inner = (
        nested_or_text(part.get("content")) if isinstance(part, dict) and part.get("type") == "text" else None
    )
    return (
        inner if isinstance(inner, dict) and str(inner.get("type")) in _CALLS | _RESULTS | _THOUGHTS else part
    )


def unpacked(raw: Any) -> dict[str, Any]:
    """For tracers and tables, which hold parts as JSON. In a request's own body, that would be text."""
    raw = _flat(raw)
    parts = nested_or_text(content := raw.get("content"))
    if parts and _is_parts(parts, _TEXT_PARTS | _THOUGHTS | _CALLS | _RESULTS):
        is_listing = raw.get("role") == "tool" and any(part.get("type") == "file" for part in parts)
        content = content if is_listing else parts
    return raw | {"content": list(map(_block, raw["parts"])) if "parts" in raw and not content else content}


def _convert(raw: dict[str, Any]) -> list[Message]:
    """One logged message, after any tool results that it holds."""
    speaker = (raw.get("role") or raw.get("from") or raw["type"]).strip().lower()
    speaker = speaker.removesuffix("chunk").removesuffix("message")
    role = (
        speaker if speaker == "developer" else ROLES.get(speaker, "tool" if raw.get("tool_call_id") else None)
    )
    if role is None:
        raise Unusable("unknown_role")
    if raw.get("images") or raw.get("audio"):
        raise Unusable("images")
    content = raw.get("content")
    if content is None or (content == "" and raw.get("contents")):
        if role != "assistant" and raw.keys().isdisjoint(("content", "contents", "parts", "value", "text")):
            raise Unusable("bad_shape")
        content = raw.get("contents") or raw.get("parts") or raw.get("value") or raw.get("text")
    texts, reasoning, calls, results = (
        ([content], "", [], []) if isinstance(content, str) else _sort_parts(content, role)
    )
    text = "\n".join(texts)

    if role == "assistant":
        legacy = [raw["function_call"]] if raw.get("function_call") else []
        if "function_call_name" in raw:
            legacy = [
                {"name": raw["function_call_name"], "arguments": raw.get("function_call_arguments_json")}
            ]
        beside = list(map(_call, nested(raw.get("tool_calls")) or legacy))
        # LangChain has each call twice, among the parts and beside them.
        calls = beside or list({call["id"] or at: call for at, call in enumerate(calls)}.values())
        reasoning = text_of(raw.get("reasoning_content") or raw.get("reasoning") or reasoning)
        message = assistant(text or text_of(raw.get("refusal")), reasoning, calls)
    elif results and not texts:
        return results
    elif role == "tool":
        message = tool_result(text, raw.get("tool_call_id") or (raw.get("tool_call_ids") or [None])[0])
    else:
        message = {"role": role, "content": text}
    if name := raw.get("name"):
        message["name"] = text_of(name)
    return [*results, message]


def pair_calls(messages: list[Message]) -> None:
    """Number the calls that were logged without an id, and give results without one the next open call."""
    waiting: dict[str, None] = {}
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = {}
            for call in message.get("tool_calls", ()):
                count += 1
                call["id"] = call["id"] or f"call_{count}"
                waiting[call["id"]] = None
        elif message["role"] == "tool":
            message["tool_call_id"] = message.get("tool_call_id") or next(iter(waiting), f"call_{count}")
            waiting.pop(message["tool_call_id"], None)


def read_messages(logged: Iterable[Any]) -> tuple[list[Message], tuple[int, ...]]:
    """The messages, and the positions of those that `weight: 0` excludes from training."""
    messages: list[Message] = []
    context_only: list[int] = []
    for raw in logged:
        # Most messages need no conversion, which is slow.
        is_plain = type(raw) is dict and len(raw) == 2 and type(raw.get("content")) is str
        if is_plain and raw.get("role") in ("user", "assistant", "system"):
            messages.append({"role": raw["role"], "content": raw["content"]})
        else:
            messages += _convert(raw := _flat(raw))
            if first(raw, "weight", "loss_weight") == 0 and messages[-1]["role"] == "assistant":
                context_only.append(len(messages) - 1)
    return messages, tuple(context_only)


def read_tools(logged: Any) -> list[dict[str, Any]] | None:
    """OpenAI's nested shape is kept as it is. Built-in tools, which have no schema to render, are dropped."""
    logged = nested(logged)
    if not logged:
        return None
    tools = []
    for tool in map(nested, [logged] if isinstance(logged, dict) else logged):
        tool = nested(tool["tool"]["json_schema"]) if "tool" in tool else tool  # OpenInference's
        if isinstance(tool.get("function"), dict):
            tools.append(tool)
        elif (fields := with_field_names(tool)).get("name"):
            schema = nested(first(fields, "parameters", "input_schema", "parameters_json_schema"))
            function = {
                "name": fields["name"],
                "description": fields.get("description"),
                "parameters": schema,
            }
            function |= {"strict": fields.get("strict") or None}
            tools.append(
                {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
            )
        else:
            tools += read_tools(fields.get("function_declarations")) or ()
    return tools or None
