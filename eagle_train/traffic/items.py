"""The items of OpenAI's Responses API, which Codex also logs, as messages."""

from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.messages import assistant, read_messages
from eagle_train.traffic.parts import tool_call, tool_result
from eagle_train.traffic.skips import Unusable


def extend_turn(messages: list[Message], more: Message) -> None:
    """Adjacent reasoning, text and calls are one assistant turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(more)
        return
    both = messages[-1], more
    messages[-1] = assistant(
        "\n".join(filter(None, (message["content"] for message in both))),
        "".join(message.get("reasoning_content", "") for message in both),
        [call for message in both for call in message.get("tool_calls", ())],
    )


def add_item(messages: list[Message], item: dict[str, Any]) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        for message in read_messages([item])[0]:
            if message["role"] == "assistant":
                extend_turn(messages, message)
            else:
                messages.append(message)
    elif kind == "reasoning":
        # Its summary and its encrypted form are not the text that was generated.
        if text := "".join(part["text"] for part in item.get("content") or ()):
            extend_turn(messages, assistant("", text))
    elif kind.endswith("_output"):
        messages.append(tool_result(item.get("output", item.get("tools")), item.get("call_id")))
    elif kind.endswith("_call") and item.get("call_id"):
        arguments = {"input": item["input"]} if "input" in item else item.get("arguments", item.get("action"))
        call = tool_call(item.get("name") or kind.removesuffix("_call"), arguments, item["call_id"])
        extend_turn(messages, assistant("", None, [call]))
    elif kind == "item_reference":
        raise Unusable("missing_history")
    elif not (kind.endswith("_call") or kind.startswith(("mcp_", "ghost_"))):  # The server's own, or a note.
        raise Unusable("unsupported_content")


def read_items(items: Any) -> list[Message]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Message] = []
    for item in items or ():
        add_item(messages, item)
    return messages
