"""Claude Code's session files: a tree of lines, one for each block of a message."""

from dataclasses import dataclass, field
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.formats.base import ROW_FAULTS, Reader, Sink, reason_for
from eagle_train.traffic.messages import read_messages
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import identifier

_BOOKKEEPING = ("leaf_uuid", "snapshot", "session_id", "message_id")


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


class ClaudeCode(Reader):
    name = "claude-code"
    signatures = ({"type", "uuid", "parent_uuid"}, {"type", "uuid", "message"})

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._nodes: list[_Node] = []
        self._by_id: dict[str, _Node | None] = {}
        """By line uuid, message id and call id."""

    def claims(self, fields: frozenset[str]) -> bool:
        note = "type" in fields and fields.isdisjoint(
            ("messages", "prompt", "input", "role", "text", "request")
        )
        return super().claims(fields) or (note and not fields.isdisjoint(_BOOKKEEPING) and len(fields) <= 6)

    def read(self, row: Row, place: Place) -> None:
        if not row.get("uuid"):
            return
        session = identifier(row.get("session_id"))
        above = None if row.get("is_compact_summary") else row.get("parent_uuid")
        if not above and self._nodes and self._nodes[-1].session != session:
            self.end_file()
        parent = self._by_id[row["uuid"]] = self._by_id.get(above or "")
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
                node.orphan = bool(above) and above not in self._by_id
                self._nodes.append(node)
            node.blocks.append(block)
            for key in (row["uuid"], message.get("id"), block["id"] if kind == "tool_use" else None):
                if key:
                    self._by_id[key] = node

    def end_file(self) -> None:
        """Each path from a root to a leaf is a thread. A message that cannot be used ends its path."""
        usable: dict[_Node, list[Message]] = {}
        ends: dict[_Node, None] = {}
        broken: set[_Node] = set()
        for node in self._nodes:
            if node.parent in broken:
                broken.add(node)
                continue
            try:
                if node.orphan:
                    raise Unusable("missing_history")
                usable[node] = read_messages([{"role": node.role, "content": node.blocks}])[0]
                if node.results:
                    usable[node] += read_messages([{"role": "user", "content": node.results}])[0]
            except ROW_FAULTS as fault:
                broken.add(node)
                self.sink.skip(reason_for(fault), node.place)
            if node in usable:
                if node.parent:
                    ends.pop(node.parent, None)
                ends[node] = None
        for end in ends:
            path = [end]
            while path[-1].parent:
                path.append(path[-1].parent)
            model = next((node.model for node in path if node.model), None)
            messages = [message for node in reversed(path) for message in usable[node]]
            with self.blaming(end.place):
                self.emit(Entry(messages, session=end.session, model=model), end.place)
        self._nodes, self._by_id = [], {}
