"""Claude Code's session files: a tree of lines, one for each block of a message."""

import re
from dataclasses import dataclass, field
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.bodies import logged_prompt
from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.formats.transcript import is_local
from eagle_train.traffic.messages import positions, read_messages
from eagle_train.traffic.skips import ROW_FAULTS, Unusable, reason_for
from eagle_train.traffic.values import identifier

_NOTE = re.compile(
    r"summary|tag|mode|file-history-\w+|queue-operation|last-prompt|pr-link|\w+-(?:title|mode|name|setting)"
)
_BOOKKEEPING = ("leaf_uuid", "snapshot", "session_id", "message_id")
_REQUESTS = (
    "messages",
    "conversations",
    "prompt",
    "question",
    "instruction",
    "input",
    "role",
    "text",
    "request",
    "body",
)


@dataclass(eq=False)
class _Node:
    """A message. An assistant's also holds the results of its calls, whose lines fork the tree."""

    parent: "_Node | None"
    role: str
    place: Place
    session: str | None
    model: str | None
    blocks: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    orphan: bool = False
    is_summary: bool = False
    seen: int | list[int] | None = None


def _above(row: Row) -> str | None:
    """The id of the line that this one follows. A summary begins a thread of its own."""
    return None if row.get("is_compact_summary") else row.get("parent_uuid")


class ClaudeCode(Reader):
    name = "claude-code"
    signatures = ({"type", "uuid", "parent_uuid"}, {"type", "uuid", "message"})

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._nodes: list[_Node] = []
        self._by_id: dict[str, _Node | None] = {}
        """By line uuid, message id and call id."""
        self._early: dict[str, list[tuple[Row, Place]]] = {}
        """Lines that were written before their parent, by its uuid."""
        self._lost: set[str] = set()
        """The lines whose history is not in the file."""

    def wants(self, row: Row) -> bool:
        """Its notes, such as `summary` and `queue-operation`."""
        if "type" not in row or row.keys().isdisjoint(_BOOKKEEPING) or not row.keys().isdisjoint(_REQUESTS):
            return False
        return bool(self._nodes) or bool(_NOTE.fullmatch(str(row["type"])))

    def read(self, row: Row, place: Place) -> None:
        if not row.get("uuid"):
            return
        above = _above(row)
        if not above and self._nodes and self._nodes[-1].session != identifier(row.get("session_id")):
            self.end_file()
        if above and above not in self._by_id:
            self._early.setdefault(above, []).append((row, place))
        else:
            self._add_all([(row, place)])

    def _add_all(self, ready: list[tuple[Row, Place]]) -> None:
        for row, place in ready:
            with self.blaming(place):
                self._add(row, place)
                ready += self._early.pop(row["uuid"], ())

    def _add(self, row: Row, place: Place) -> None:
        session = identifier(row.get("session_id"))
        above = _above(row)
        orphan = bool(above) and (above not in self._by_id or above in self._lost)
        if orphan:
            self._lost.add(row["uuid"])
        parent = self._by_id[row["uuid"]] = self._by_id.get(above or "")
        if (row.get("attachment") or {}).get("type") == "queued_command":
            # It was typed while the model was at work.
            row = row | {"type": "user", "message": {"content": row["attachment"]["prompt"]}}
        message = row.get("message") or {}
        if row["type"] not in ("user", "assistant") or message.get("model") == "<synthetic>":
            return

        content = message["content"]
        node = self._by_id.get(message.get("id") or "")
        for block in content if isinstance(content, list) else [content]:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result" and (caller := self._by_id.get(block["tool_use_id"])):
                caller.results.append(block)
                parent = self._by_id[row["uuid"]] = caller
                continue
            if node is None:
                node = _Node(parent, row["type"], place, session, identifier(message.get("model")))
                node.orphan, node.is_summary = orphan, bool(row.get("is_compact_summary"))
                node.seen = logged_prompt(message)
                self._nodes.append(node)
            node.blocks.append(block)
            for key in (row["uuid"], message.get("id"), block["id"] if kind == "tool_use" else None):
                if key:
                    self._by_id[key] = node

    def end_file(self) -> None:
        """Each path from a root to a leaf is a thread. A message that cannot be used ends its path."""
        while self._early:
            self._add_all(self._early.pop(next(iter(self._early))))
        usable: dict[_Node, list[Message]] = {}
        faults: dict[_Node | None, tuple[str, Place]] = {}
        for node in self._nodes:
            try:
                if node.parent in faults:
                    faults[node] = faults[node.parent]
                    continue
                if node.orphan:
                    raise Unusable("missing_history")
                usable[node] = read_messages([{"role": node.role, "content": node.blocks}])[0]
                if node.results:
                    usable[node] += read_messages([{"role": "user", "content": node.results}])[0]
            except ROW_FAULTS as fault:
                faults[node] = reason_for(fault), node.place
        parents: set[_Node | None] = set()
        continued: set[_Node | None] = set()
        ends = []
        for node in reversed(self._nodes):
            is_leaf = node not in parents
            if is_leaf and (node.is_summary or any(map(is_local, usable.get(node, ())))):
                continue
            parents.add(node.parent)
            if node in faults and (is_leaf or (node.role == "assistant" and node not in usable)):
                self.sink.skip(*faults[node])
            if node in usable:
                continued.add(node.parent)
                if node not in continued:
                    ends.append(node)
        for end in reversed(ends):
            path = [end]
            while path[-1].parent:
                path.append(path[-1].parent)
            model = next((node.model for node in path if node.model), None)
            messages = [message for node in reversed(path) for message in usable[node]]
            times = [node.place.time for node in reversed(path) for _ in usable[node]]
            entry = Entry(messages, session=end.session, model=model, seen=None if end.results else end.seen)
            entry.turn_times = {at: times[at] for at in positions(messages, "assistant") if times[at]}
            with self.blaming(end.place):
                self.emit(entry, end.place)
        self._nodes, self._by_id, self._lost = [], {}, set()
