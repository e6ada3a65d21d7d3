"""A request body and its response, in any of the APIs that gateways and engines pass on."""

from contextlib import suppress
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, JsonObject
from eagle_train.traffic.items import read_items
from eagle_train.traffic.messages import assistant, gist, read_messages, read_tools, system_prompt
from eagle_train.traffic.parameters import is_on, read_constraints, read_sampling, read_template_kwargs
from eagle_train.traffic.parts import text_of
from eagle_train.traffic.rendered import from_rendered, from_text
from eagle_train.traffic.skips import ROW_FAULTS, Unusable
from eagle_train.traffic.values import identifier, nested, nested_or_text

SESSION_FIELDS = ("session_id", "conversation_id", "thread_id")
_NOT_SAID = "usage", "usage_metadata", "generations", "toolCallId", "finishReason"
"""JSON with one of these is a framework's record of a reply, and not the reply's text."""
_USAGE = "prompt_token_ids", "usage", "prompt_tokens", "input_tokens"
_INPUT_TOKENS = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
"""Anthropic's API counts cached tokens apart."""


def session_of(fields: JsonObject) -> str | None:
    for name in SESSION_FIELDS:
        if name in fields and (session := identifier(fields[name])):
            return session
    return None


def logged_prompt(*holders: Any) -> int | list[int] | None:
    """The prompt's ids, else their count, from the first row or response that has either."""
    for holder in holders:
        if not isinstance(holder, dict) or holder.keys().isdisjoint(_USAGE):
            continue
        with suppress(*ROW_FAULTS):
            if (ids := nested(holder.get("prompt_token_ids"))) and set(map(type, ids)) == {int}:
                return list(ids)
            usage = nested(holder.get("usage")) or holder
            if "prompt_tokens" in usage or "input_tokens" in usage:
                count = usage.get("prompt_tokens") or sum(int(usage.get(name) or 0) for name in _INPUT_TOKENS)
                if 0 < float(count) < 2**31:
                    return int(float(count))
    return None


def with_extra_body(body: JsonObject) -> JsonObject:
    """As a client sends it: with the fields of `extra_body` among the others."""
    return {**body, **(nested(body["extra_body"]) or {})} if "extra_body" in body else body


def with_settings(entry: Entry, body: JsonObject) -> Entry:
    """Give `entry` the tools, sampling, switches, constraints, model and session that `body` names."""
    if tools := body.get("tools") or body.get("functions"):
        entry.tools = read_tools(tools)
    entry.sampling = read_sampling(body)
    entry.template_kwargs = read_template_kwargs(body)
    entry.options |= read_constraints(body, bool(entry.tools) and entry.rendered is None)
    if not isinstance(entry.rendered, list) and is_on(body.get("add_special_tokens")):
        entry.options["add_special_tokens"] = True
    entry.session = session_of(body)
    entry.model = identifier(body.get("model"))
    return entry


def _reply(response: Any) -> list[Message]:
    parsed = nested_or_text(response)
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], dict):
        is_items = parsed[0].get("type") == "message" or ("type" in parsed[0] and "role" not in parsed[0])
        parsed = {"output": parsed} if is_items else parsed[0]
    if isinstance(parsed, dict):
        if choice := (parsed.get("choices") or parsed.get("candidates") or [None])[0]:
            said = choice.get("message") or choice.get("content") or {"content": choice["text"]}
            parsed = {"role": "assistant", **said}
        if isinstance(parsed.get("output"), list):
            return read_items(parsed["output"])
        if "role" in parsed or parsed.get("type") in ("ai", "constructor"):
            return read_messages([parsed])[0]
        if not parsed.keys().isdisjoint(_NOT_SAID):
            return []
    return [assistant(text_of(response))] if isinstance(response, str | int | float) else []


def read_reply(response: Any) -> list[Message]:
    """The reply as a list of one message, or of none: a request is of use without it."""
    if response is None:
        return []
    with suppress(*ROW_FAULTS):
        (message,) = _reply(response)
        if message["role"] == "assistant" and (message["content"] or "tool_calls" in message):
            return [message]
    return []


def _with_reply(entry: Entry, body: JsonObject, last: Any, response: Any) -> Entry:
    """`last` is the request's last message as it was logged. An assistant's is the reply itself in a data set,
    and in a request it is part of the prompt: either begun for the target to go on with, or a finished turn."""
    messages, reply = entry.messages, read_reply(response)
    if not messages or messages[-1]["role"] != "assistant":
        messages += reply
        if body.get("add_generation_prompt") is False and not reply:
            entry.options["add_generation_prompt"] = False
        return entry
    last = last if isinstance(last, dict) else {}
    is_open = is_on(body.get("continue_final_message")) or is_on(last.get("prefix") or last.get("partial"))
    is_open |= "input" in body and last.get("status") in ("in_progress", "incomplete")
    if reply and gist(reply[0]) == gist(messages[-1]):
        return entry  # The logger's list of messages had been added to.
    answer = nested_or_text(response)
    is_open |= isinstance(answer, dict) and answer.get("type") == "message"  # So Anthropic's API has it.
    if is_open or reply or is_on(body.get("add_generation_prompt")):
        entry.tail, entry.rendered_reply = messages.pop(), reply[0]["content"] if reply else None
        entry.options |= {"continue_final_message": is_open, "add_generation_prompt": not is_open}
    return entry


def _from_prompt(body: JsonObject, response: Any, raw: bool) -> Entry:
    prompt, answer = body["prompt"], nested_or_text(response)
    if isinstance(prompt, list) and len(prompt) == 1 and type(prompt[0]) is not int:
        prompt = prompt[0]
    text = reply[0]["content"] if (reply := read_reply(response)) else None
    with suppress(*ROW_FAULTS):
        raw = raw or (isinstance(answer, dict) and "text" in answer["choices"][0])
    if raw or isinstance(prompt, list):
        entry = from_rendered(prompt if isinstance(prompt, list) else text_of(prompt), text)
        return with_settings(entry, {"add_special_tokens": True} | body)
    entry = from_text(text_of(prompt), text)
    if entry.rendered is None:
        entry.messages[:0] = system_prompt(body.get("system"))
    return with_settings(entry, body)


def from_body(body: JsonObject, response: Any = None, *, raw: bool = False) -> Entry:
    """Read a Chat Completions, Anthropic Messages, Responses or Completions request.

    A `prompt` is templated unless it is known to be `raw`, or has a template's markers already.
    """
    body = with_extra_body(body)
    if body.get("images"):
        raise Unusable("images")
    if body.get("messages"):
        logged = nested(body["messages"]) or ()
        messages, context_only = read_messages(logged)
        if "system" in body and messages and messages[0]["role"] not in ("system", "developer"):
            system = system_prompt(body["system"])
            messages, context_only = system + messages, tuple(at + len(system) for at in context_only)
        entry = Entry(messages, context_only=context_only)
    elif logged := body.get("input"):
        entry = Entry(system_prompt(body.get("instructions")) + read_items(logged))
    elif body.get("prompt"):
        return _from_prompt(body, response, raw)
    else:
        raise Unusable("no_turn")
    return with_settings(_with_reply(entry, body, logged and logged[-1], response), body)
