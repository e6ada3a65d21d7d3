"""The output of `opencode export`. A row is a session."""

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.formats.transcript import Transcript
from eagle_train.traffic.messages import read_messages, tool_result
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import identifier

_BOOKKEEPING = "step-start", "step-finish", "snapshot", "patch", "agent", "retry"
_STANDS_FOR = {
    "compaction": "What did we do so far?",
    "subtask": "The following tool was executed by the user",
}
"""The text that opencode sends in place of these parts."""


def _step(role: str, parts: list[JsonObject]) -> list[Message]:
    """Text files and folders are sent as text parts beside their own."""
    content: list[object] = []
    results = []
    for part in parts:
        kind, state = part["type"], part.get("state") or {}
        if kind == "file" or state.get("attachments"):
            if part.get("mime") not in ("text/plain", "application/x-directory"):
                raise Unusable("images")
        elif kind == "tool":
            content.append({"type": "tool_use", "id": part["callID"], "name": part["tool"], **state})
            results.append(tool_result(state.get("output", state.get("error")), part["callID"]))
        elif kind not in _BOOKKEEPING and not part.get("ignored"):
            content.append(_STANDS_FOR.get(kind, part))
    return read_messages([{"role": role, "content": content}])[0] + results if content else []


class Opencode(Reader):
    name = "opencode"

    def wants(self, row: Row) -> bool:
        first = row["messages"][:1] if "info" in row and isinstance(row.get("messages"), list) else ()
        return any(isinstance(message, dict) and {"info", "parts"} <= message.keys() for message in first)

    def read(self, row: Row, place: Place) -> None:
        transcript, asked = Transcript(self, Entry([], session=identifier(row["info"].get("id")))), []
        for message in row["messages"]:
            with transcript.event(place):
                info, steps, start = message["info"], [[]], len(transcript.messages)  # type: ignore[var-annotated]
                transcript.settings.model = identifier(info.get("modelID")) or transcript.settings.model
                for part in message["parts"]:  # Each step is a call of the model.
                    steps += [[]] * (part["type"] == "step-start")
                    steps[-1].append(part)
                transcript.messages += [each for step in steps for each in _step(info["role"], step)]
                if info["role"] == "user":
                    asked = transcript.messages[start:]
                elif info.get("summary"):  # The history starts again from the request for it.
                    summary = transcript.messages[start:]
                    transcript.restart()
                    transcript.messages += asked + summary
                    transcript.carry()
        transcript.emit()
