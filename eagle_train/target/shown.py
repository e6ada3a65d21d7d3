"""Messages and tools as vLLM shows them to a chat template."""

from typing import Any

from eagle_train.records import Message


def without_developer(messages: list[Message]) -> list[Message]:
    """As vLLM has them for a template without that role: as system messages, all in one unless that is the first."""
    renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if all(m["role"] != "system" for m in renamed[1:]):
        return renamed
    text = "\n\n".join(m["content"] for m in renamed if m["role"] == "system" and m["content"])
    return [{"role": "system", "content": text}, *(m for m in renamed if m["role"] != "system")]


def shown_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A template may print the whole object, and vLLM gives it these fields in this order, null or not."""
    given = tool["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
    return {"type": "function", "function": function}


def shown_message(message: Message) -> Message:
    """With its reasoning under both names, and its calls' fields in vLLM's order."""
    if "reasoning_content" in message:
        message = message | {"reasoning": message["reasoning_content"]}
    if "tool_calls" in message:
        calls = [
            {"id": call.get("id"), "function": dict(sorted(call["function"].items())), "type": "function"}
            for call in message["tool_calls"]
        ]
        message = message | {"tool_calls": calls}
    return message
