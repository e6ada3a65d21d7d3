"""Threads as OpenAI chat rows, and back. Reading the rows again gives the same requests."""

import json
from dataclasses import replace
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.bodies import from_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Row
from eagle_train.traffic.rendered import from_rendered
from eagle_train.traffic.values import nested

EARLIER = "earlier_requests"
"""How the thread's earlier requests differed from its last, where any did."""


def _as_sent(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "content": message["content"] or None, "tool_calls": calls}


def _row(entry: Entry) -> Row:
    messages = [_as_sent(message) if "tool_calls" in message else message for message in entry.messages]
    for position in entry.context_only:
        if position < len(messages):
            messages[position] = {**messages[position], "weight": 0}
    row: Row = {"messages": messages, **entry.sampling}
    for name, value in (
        ("tools", entry.tools),
        ("chat_template_kwargs", entry.template_kwargs),
        ("model", entry.model),
        ("rendered_prompt", entry.rendered),
        ("rendered_reply", entry.rendered_reply),
    ):
        if value:
            row[name] = value
    return row


def _difference(row: Row, last: Row) -> JsonObject:
    """`row` as changes to `last`. A number in place of messages stands for that many of `last`'s."""
    changes: JsonObject = {name: row.get(name) for name in last | row if row.get(name) != last.get(name)}
    messages = row["messages"]
    if messages == last["messages"][: len(messages)]:
        changes["messages"] = len(messages)
    elif messages[:-1] == last["messages"][: len(messages) - 1]:
        changes |= {"messages": len(messages) - 1, "then": messages[-1]}
    return changes


def _is_implied(entry: Entry, last: Entry) -> bool:
    """Whether `last` alone gives the request that `entry` logged."""
    return (
        entry.rendered is None
        and last.rendered is None
        and entry.messages == last.messages[: len(entry.messages)]
        and entry.sampling == last.sampling
        and entry.tools == last.tools
        and entry.template_kwargs == last.template_kwargs
        and entry.model == last.model
    )


def to_row(name: str, last: Entry, earlier: list[Entry], *, branched: bool) -> Row:
    """Where a conversation has `branched`, another thread could imply other settings for a shared turn."""
    names: JsonObject = {"id": name, "session_id": name} if last.session else {"id": name}
    if last.context_only:
        asked = {end for entry in earlier for end in entry.turns() if end not in entry.context_only}
        last = replace(last, context_only=tuple(set(last.context_only) - asked))
    row = _row(last)
    if all(not branched and _is_implied(entry, last) for entry in earlier):
        return names | row
    return names | row | {EARLIER: [_difference(_row(entry), row) for entry in earlier]}


def _entry(row: Row, response: Any) -> Entry:
    if row.get("rendered_prompt"):
        return with_settings(from_rendered(row["rendered_prompt"], row.get("rendered_reply")), row)
    return from_body(row, response)


def from_row(row: Row, response: Any = None) -> list[Entry]:
    entries = []
    for change in nested(row.get(EARLIER)) or ():
        earlier = row | change
        if isinstance(change["messages"], int):
            earlier["messages"] = nested(row["messages"])[: change["messages"]]
            earlier["messages"] += [change["then"]] if change.get("then") else []
        entries.append(_entry(earlier, None))
    entries.append(_entry(row, response))
    return entries
