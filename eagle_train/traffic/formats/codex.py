"""Codex CLI rollouts. Older ones have a header and then bare items, with no envelope."""

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.formats.transcript import Transcript
from eagle_train.traffic.items import add_item, read_items
from eagle_train.traffic.messages import positions, system_prompt
from eagle_train.traffic.values import identifier

_KINDS = "session_meta", "turn_context", "response_item", "compacted", "event_msg"


class Codex(Reader):
    name = "codex"
    signatures = ({"id", "timestamp", "instructions"},)

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._transcript = Transcript(self, Entry([]))
        self._system: list[Message] = []

    def claims(self, fields: frozenset[str]) -> bool:
        return super().claims(fields) and fields <= {"id", "timestamp", "instructions", "git", "cwd"}

    def wants(self, row: Row) -> bool:
        if self._transcript.settings.session:
            return "type" in row or "record_type" in row
        return "payload" in row and row.get("type") in _KINDS

    def read(self, row: Row, place: Place) -> None:
        kind, payload, transcript = row.get("type"), row.get("payload", row), self._transcript
        if "payload" not in row:
            kind = "response_item" if kind else row.get("record_type", "session_meta")
        if kind == "session_meta":
            self.end_file()
            instructions = payload.get("base_instructions") or payload.get("instructions")
            self._system = system_prompt(instructions)
            self._transcript.settings.session = identifier(payload.get("id"))
            self._transcript.messages += self._system
        elif kind == "turn_context":
            transcript.settings.model = identifier(payload.get("model"))
        elif kind == "response_item":
            with transcript.event(place):
                add_item(transcript.messages, payload)
        elif kind == "compacted":
            transcript.restart()
            with transcript.event(place):
                history = read_items(payload.get("replacement_history") or payload["message"])
                transcript.messages += self._system + history
            transcript.carry()
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back" and payload["num_turns"] > 0:
            asked = positions(transcript.messages, "user")
            if asked:
                transcript.rewind(asked[-payload["num_turns"] :][0])

    def end_file(self) -> None:
        self._transcript.emit()
        self._transcript, self._system = Transcript(self, Entry([])), []
