"""The parts of a message in any dialect: text, reasoning, tool calls and their results."""

import json
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import (
    field_name,
    first,
    nested,
    nested_or_text,
    parse_exactly,
    with_field_names,
)

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal"}
_THOUGHTS = {"thinking", "reasoning", "redacted_thinking"}
_CALLS = {"tool_use", "tool_call", "function_call"}
_RESULTS = {"tool_result", "tool_call_response", "function_response"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "blob", "uri", "inline_data", "binary")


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


def read_call(logged: Any) -> dict[str, Any]:
    if type(logged) is dict and "id" in logged and "arguments" in (function := logged.get("function") or {}):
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


def sort_parts(content: Any, role: str) -> tuple[list[str], str, list[dict[str, Any]], list[Message]]:
    """Text, reasoning, calls and results: most frameworks keep them all among the parts."""
    texts, reasoning, calls, results = [], "", [], []
    for part in content if isinstance(content, list) else [content]:
        kind, fields = _typed(part) if isinstance(part, dict) else ("text", {})
        if kind in _THOUGHTS:
            reasoning += text_of(first(fields, "thinking", "reasoning", "content", "text", "value"))
        elif kind in _CALLS:
            calls.append(read_call(fields))
        elif kind in _RESULTS:
            results.append(_result(kind, fields))
        elif role == "tool" and isinstance(part, dict | list) and not _is_parts([part], _TEXT_PARTS):
            texts.append(json.dumps(part, ensure_ascii=False))
        elif part is not None:
            texts.append(text_of(part))
    return texts, reasoning, calls, results


def _block(part: Any) -> Any:
    """OpenLLMetry writes a block that it does not know as a text part."""
    inner = (
        nested_or_text(part.get("content")) if isinstance(part, dict) and part.get("type") == "text" else None
    )
    return (
        inner if isinstance(inner, dict) and str(inner.get("type")) in _CALLS | _RESULTS | _THOUGHTS else part
    )


def parsed_parts(content: Any, is_result: bool) -> Any:
    """Content in which a tracer wrote the list of parts, or some of them, as JSON."""
    parts = nested_or_text(content)
    if not (parts and _is_parts(parts, _TEXT_PARTS | _THOUGHTS | _CALLS | _RESULTS)):
        return content
    is_listing = is_result and any(part.get("type") == "file" for part in parts)
    return content if is_listing else list(map(_block, parts))
