"""A request body and its response, in any of the APIs that gateways and engines pass on."""

from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, JsonObject
from eagle_train.traffic.items import read_items
from eagle_train.traffic.messages import assistant, read_messages, read_tools, system_prompt, text_of
from eagle_train.traffic.parameters import read_sampling, read_template_kwargs
from eagle_train.traffic.rendered import from_rendered, from_text
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import identifier, nested, nested_or_text

SESSION_FIELDS = ("session_id", "conversation_id", "thread_id")


def session_of(fields: JsonObject) -> str | None:
    for name in SESSION_FIELDS:
        if name in fields and (session := identifier(fields[name])):
            return session
    return None


def with_settings(entry: Entry, body: JsonObject) -> Entry:
    """Give `entry` the tools, sampling, switches, model and session that `body` names."""
    if "extra_body" in body:
        body = {**body, **(nested(body["extra_body"]) or {})}
    if tools := body.get("tools") or body.get("functions"):
        entry.tools = read_tools(tools)
    entry.sampling = read_sampling(body)
    entry.template_kwargs = read_template_kwargs(body)
    entry.session = session_of(body)
    entry.model = identifier(body.get("model"))
    return entry


def _reply(response: Any) -> list[Message]:
    parsed = nested_or_text(response)
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], dict):
        if "role" in parsed[0] and parsed[0].get("type") != "message":
            parsed = parsed[0]
        elif "type" in parsed[0]:
            parsed = {"output": parsed}
    if isinstance(parsed, dict):
        if parsed.get("choices"):
            choice = parsed["choices"][0]
            parsed = {"role": "assistant", **(choice.get("message") or {"content": choice["text"]})}
        if "role" in parsed:
            return read_messages([parsed])[0]
        if isinstance(parsed.get("output"), list):
            return read_items(parsed["output"])
    return [assistant(text_of(response))] if isinstance(response, str | int | float) else []


def read_reply(response: Any) -> list[Message]:
    """The reply as a list of one message, or of none: a request is of use without it."""
    try:
        messages = _reply(response)
    except (Unusable, KeyError, TypeError, AttributeError):
        return []
    if len(messages) != 1 or messages[0]["role"] != "assistant":
        return []
    return messages if messages[0]["content"] or "tool_calls" in messages[0] else []


def from_body(body: JsonObject, response: Any = None) -> Entry:
    """Read a Chat Completions, Anthropic Messages, Responses or Completions request."""
    reply = read_reply(response) if response is not None else []
    if body.get("images"):
        raise Unusable("images")
    if body.get("messages"):
        messages, context_only = read_messages(nested(body["messages"]) or ())
        if "system" in body and messages and messages[0]["role"] not in ("system", "developer"):
            system = system_prompt(body["system"])
            messages, context_only = system + messages, tuple(at + len(system) for at in context_only)
        entry = Entry(messages + reply, context_only=context_only)
    elif body.get("input"):
        entry = Entry(system_prompt(body.get("instructions")) + read_items(body["input"]) + reply)
    elif prompt := body.get("prompt"):
        text = reply[0]["content"] if reply else None
        if isinstance(prompt, list) and len(prompt) == 1:
            prompt = prompt[0]
        entry = from_rendered(prompt, text) if isinstance(prompt, list) else from_text(text_of(prompt), text)
        if entry.rendered is None:
            entry.messages[:0] = system_prompt(body.get("system"))
    else:
        raise Unusable("no_turn")
    return with_settings(entry, body)
