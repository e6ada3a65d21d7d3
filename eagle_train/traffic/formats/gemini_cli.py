"""Gemini CLI's sessions: a header and a line for each message, or, from older releases, one document."""

from itertools import zip_longest
from typing import Any

from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.formats.transcript import Transcript
from eagle_train.traffic.messages import read_messages
from eagle_train.traffic.times import dated
from eagle_train.traffic.values import identifier, with_field_names


def _logged(row: Row, is_answered: bool) -> list[Any]:
    """Its `thoughts` are summaries, and not what was generated."""
    if row["type"] != "gemini":
        messages = read_messages([{"role": row["type"], "content": row["content"]}])[0]
        is_command = (
            not is_answered and messages[0]["role"] == "user" and messages[0]["content"][:1] in ("/", "?")
        )
        return [] if is_command else messages
    calls = row.get("tool_calls") or []
    results = [{"role": "tool", "content": call["result"]} for call in calls if call.get("result")]
    return [{"role": "assistant", "content": row.get("content"), "tool_calls": calls}, *results]


class GeminiCli(Reader):
    name = "gemini-cli"
    signatures = ({"session_id", "project_hash"},)

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._session: str | None = None
        self._lines: dict[str, tuple[Row, Place]] = {}
        """A line with an earlier one's id replaces it."""

    def wants(self, row: Row) -> bool:
        return bool(self._session) and ({"id", "type"} <= row.keys() or any(name[:1] == "$" for name in row))

    def read(self, row: Row, place: Place) -> None:
        if "project_hash" in row and row["session_id"] != self._session:
            self.end_file()
            self._session = identifier(row["session_id"])
        if "$rewind_to" in row:
            while row["$rewind_to"] in self._lines:
                self._lines.popitem()
        elif (whole := row.get("$set", row).get("messages")) is not None:
            self._emit()
            self._lines = {
                message["id"]: (with_field_names(message), dated(place, message)) for message in whole
            }
        elif "type" in row:
            self._lines[row["id"]] = row, place

    def _emit(self) -> None:
        transcript, answered = Transcript(self, Entry([], session=self._session)), {None}
        said = [
            line for line in self._lines.values() if line[0].get("type") not in ("info", "warning", "error")
        ]
        for (row, place), following in zip_longest(said, [row.get("type") for row, _ in said[1:]]):
            transcript.settings.model = identifier(row.get("model")) or transcript.settings.model
            with transcript.event(place):
                # A result may be recorded both with its call and as the next message.
                for message in read_messages(_logged(row, following == "gemini"))[0]:
                    if (call := message.get("tool_call_id")) is None or call not in answered:
                        transcript.messages.append(message)
                    answered.add(call)
        transcript.emit()

    def end_file(self) -> None:
        self._emit()
        self._session, self._lines = None, {}
