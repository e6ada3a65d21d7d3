"""Messages and tools in any dialect, as chat templates want them."""

from collections.abc import Iterable
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.parts import parsed_parts, read_call, sort_parts, text_of, tool_result
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import (
    encode,
    first,
    nested,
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


def assistant(
    content: str, reasoning: str | None = None, calls: list[dict[str, Any]] | None = None
) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def system_prompt(content: Any) -> list[Message]:
    """A system prompt that was given beside the messages, as a list of one message or none."""
    if isinstance(content, dict):
        content = content.get("parts", content)
    parts = map(text_of, content if isinstance(content, list) else [content])
    text = "".join(part for part in parts if not part.startswith(_BILLING_HEADER))
    return [{"role": "system", "content": text}] if text else []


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
    # LangChain sends no tool's name.
    if "role" not in raw and str(raw.get("type")).lower().startswith("tool"):
        raw = raw | {"name": None}
    more = raw.get("additional_kwargs")
    return raw | {name: value for name, value in more.items() if not raw.get(name)} if more else raw


def unpacked(raw: Any) -> dict[str, Any]:
    """For tracers and tables, which hold parts as JSON. In a request's own body, that would be text."""
    raw = _flat(raw)
    content = raw.get("content") if raw.get("content") or "parts" not in raw else raw["parts"]
    return raw | {"content": parsed_parts(content, raw.get("role") == "tool")}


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
        ([content], "", [], []) if isinstance(content, str) else sort_parts(content, role)
    )
    text = "\n".join(texts)

    if role == "assistant":
        legacy = [raw["function_call"]] if raw.get("function_call") else []
        if "function_call_name" in raw:
            legacy = [
                {"name": raw["function_call_name"], "arguments": raw.get("function_call_arguments_json")}
            ]
        beside = list(map(read_call, nested(raw.get("tool_calls")) or legacy))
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
                "strict": fields.get("strict") or None,
            }
            tools.append(
                {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
            )
        else:
            tools += read_tools(fields.get("function_declarations")) or ()
    return tools or None
