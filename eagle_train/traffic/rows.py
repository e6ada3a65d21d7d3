"""Threads as OpenAI chat rows, and back. Reading the rows again gives the same requests."""

from collections.abc import Iterator
from dataclasses import replace

from eagle_train.records import Message, calls_as_sent
from eagle_train.traffic.entry import Entry, JsonObject, Row
from eagle_train.traffic.times import as_text, seconds
from eagle_train.traffic.values import nested

EARLIER = "earlier_requests"
"""How the thread's earlier requests differed from its last, where any did."""
TURN_TIMES = "turn_times"
"""Those that differ from the row's own, by the number of messages before the turn."""
_MAY_DIFFER = 200
"""So many characters at the end of a prompt open the reply, and need not be in the next prompt."""


def _as_sent(message: Message) -> Message:
    return {**message, "content": message["content"] or None, "tool_calls": calls_as_sent(message)}


def _row(entry: Entry) -> Row:
    messages = [*entry.messages, entry.tail] if entry.tail else entry.messages
    messages = [_as_sent(message) if "tool_calls" in message else message for message in messages]
    for position in entry.context_only:
        if position < len(messages):
            messages[position] = {**messages[position], "weight": 0}
    row: Row = {"messages": messages, **entry.sampling, **entry.options}
    times = {end: entry.time_at(end) for end in entry.turns()} if entry.turn_times else {}
    for name, value in (
        ("tools", entry.tools),
        ("chat_template_kwargs", entry.template_kwargs),
        ("model", entry.model),
        ("timestamp", entry.time and as_text(entry.time)),
        (TURN_TIMES, {str(end): as_text(time) for end, time in times.items() if time not in (0, entry.time)}),
        ("rendered_prompt", entry.rendered),
        ("rendered_reply", entry.rendered_reply),
        ("prompt_token_ids" if isinstance(entry.seen, list) else "prompt_tokens", entry.seen),
    ):
        if value:
            row[name] = value
    return row


def _difference(row: Row, last: Row) -> JsonObject:
    """`row` as changes to `last`. A number in place of messages, or of text, stands for that much of `last`'s."""
    if "prompt_token_ids" in row:  # Each turn's ids would make the row grow with the square of its length.
        row["prompt_tokens"] = len(row.pop("prompt_token_ids"))
    changes: JsonObject = {name: row.get(name) for name in last | row if row.get(name) != last.get(name)}
    if isinstance(prompt := changes.get("rendered_prompt"), str):
        shared = max(len(prompt) - _MAY_DIFFER, 0)
        if shared and str(last.get("rendered_prompt")).startswith(prompt[:shared]):
            changes |= {"rendered_prompt": shared, "rendered_then": prompt[shared:]}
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
        and not (entry.options or entry.seen)
    )


def to_row(name: str, last: Entry, earlier: list[Entry], *, branched: bool) -> Row:
    """Where a conversation has `branched`, another thread could imply other settings for a shared turn."""
    names: JsonObject = {"id": name, "session_id": name} if last.session else {"id": name}
    if last.context_only:
        asked = {end for entry in earlier for end in entry.turns() if end not in entry.context_only}
        last = replace(last, context_only=tuple(set(last.context_only) - asked))
    if all(not branched and _is_implied(entry, last) for entry in earlier):
        times = {end: entry.time_at(end) for entry in earlier for end in entry.turns()[-1:]}
        return names | _row(replace(last, turn_times=times | (last.turn_times or {})))
    row = _row(last)
    return names | row | {EARLIER: [_difference(_row(entry), row) for entry in earlier]}


def bodies_of(row: Row) -> Iterator[Row]:
    """The row's earlier requests, and then the row."""
    for change in nested(row.get(EARLIER)) or ():
        earlier = row | change
        if isinstance(change["messages"], int):
            earlier["messages"] = nested(row["messages"])[: change["messages"]]
            earlier["messages"] += [change["then"]] if change.get("then") else []
        if isinstance(shared := change.get("rendered_prompt"), int):
            earlier["rendered_prompt"] = row["rendered_prompt"][:shared] + change["rendered_then"]
        yield earlier
    yield row


def turn_times(row: Row) -> dict[int, int] | None:
    given = nested(row.get(TURN_TIMES))
    return {int(end): seconds(time) for end, time in given.items()} if isinstance(given, dict) else None
