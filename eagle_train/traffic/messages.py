"""Messages and tools in any dialect, as chat templates want them."""

import json
from collections.abc import Iterable
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested, parse_exactly, with_field_names

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "ai", "model", "bot", "agent", "chatgpt", "bard", "bing"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_TEXT_PARTS = {"text", "input_text", "output_text", "refusal"}
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "blob", "uri")
_BILLING_HEADER = "x-anthropic-billing-header"
"""vLLM drops this system text before it renders a prompt."""


def as_keyed(message: Message) -> Message:
    """Only a template tells a developer message from a system one. Keys, folding and splits do not."""
    return message | {"role": "system"} if message["role"] == "developer" else message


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
    if isinstance(content, (dict, list)) and not _is_parts(content):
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


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and isinstance(kind := part.get("type"), str)
        and (kind in _TEXT_PARTS or _is_media(kind))
        for part in content
    )


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if "type" not in part:
        part = with_field_names(part)
    kind = (part.get("type") or ("text" if "text" in part else "")).lower()
    if kind not in _TEXT_PARTS:
        raise Unusable("images" if _is_media(kind or " ".join(part)) else "unsupported_content")
    if part.keys().isdisjoint(("text", "content", "refusal")):
        raise Unusable("bad_shape")
    return text_of(part.get("text") or part.get("content") or part.get("refusal"))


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
    parts = map(text_of, content if isinstance(content, list) else [content])
    text = "".join(part for part in parts if not part.startswith(_BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


def _sort_parts(content: Any, role: str) -> tuple[list[str], str, list[dict[str, Any]], list[Message]]:
    """Text, reasoning, calls and results: Anthropic and OpenTelemetry keep them all among the parts."""
    texts, reasoning, calls, results = [], "", [], []
    parts: list[Any] = content if isinstance(content, list) else [content]
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):
            reasoning += text_of(part.get("thinking") or part.get("content") or part.get("text"))
        elif kind in ("tool_use", "tool_call"):
            calls.append(tool_call(part["name"], part.get("input", part.get("arguments")), part.get("id")))
        elif kind in ("tool_result", "tool_call_response"):
            answer = part.get("content", part.get("response", part.get("result")))
            results.append(tool_result(answer, part.get("tool_use_id") or part.get("id")))
        elif part is not None:
            texts.append(tool_result(part)["content"] if role == "tool" and not kind else text_of(part))
    return texts, reasoning, calls, results


def _convert(raw: dict[str, Any]) -> list[Message]:
    """One logged message, after any tool results that it holds."""
    if not ("role" in raw and "content" in raw):
        raw = with_field_names(raw)
    speaker = (raw.get("role") or raw.get("from") or raw["type"]).strip().lower()
    role = speaker if speaker == "developer" else ROLES.get(speaker)
    if role is None:
        raise Unusable("unknown_role")
    if raw.get("images") or raw.get("audio"):
        raise Unusable("images")
    content = raw.get("content")
    if content is None:
        if role != "assistant" and raw.keys().isdisjoint(("content", "parts", "value", "text")):
            raise Unusable("bad_shape")
        content = raw.get("parts") or raw.get("value") or raw.get("text")
    texts, reasoning, calls, results = (
        ([content], "", [], []) if isinstance(content, str) else _sort_parts(content, role)
    )
    text = "\n".join(texts)

    if role == "assistant":
        legacy = [raw["function_call"]] if raw.get("function_call") else []
        for call in nested(raw.get("tool_calls")) or legacy:
            function = call.get("function") or call
            arguments = function.get("arguments", call.get("args"))
            calls.append(tool_call(function["name"], arguments, call.get("id")))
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
        role, content = raw.get("role"), raw.get("content")
        # Most messages need no conversion, which is slow.
        if len(raw) == 2 and type(content) is str and role in ("user", "assistant", "system"):
            messages.append({"role": role, "content": content})
        else:
            messages += _convert(raw)
            if raw.get("weight") == 0:
                context_only.append(len(messages) - 1)
    return messages, tuple(context_only)


def read_tools(logged: Any) -> list[dict[str, Any]] | None:
    """OpenAI's nested shape is kept as it is. Built-in tools, which have no schema to render, are dropped."""
    logged = nested(logged)
    if not logged:
        return None
    tools = []
    for tool in map(nested, [logged] if isinstance(logged, dict) else logged):
        if isinstance(tool.get("function"), dict):
            tools.append(tool)
        elif tool.get("name"):
            schema = nested(tool.get("parameters", tool.get("input_schema")))
            function = {"name": tool["name"], "description": tool.get("description"), "parameters": schema}
            tools.append(
                {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
            )
    return tools or None
