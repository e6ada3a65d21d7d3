"""The output of `opencode export`. A row is a session."""

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.formats.transcript import Transcript
from eagle_train.traffic.messages import read_messages
from eagle_train.traffic.parts import tool_result
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.times import dated
from eagle_train.traffic.values import identifier

_BOOKKEEPING = "step-start", "step-finish", "snapshot", "patch", "agent", "retry"
_STANDS_FOR = {
    "compaction": "What did we do so far?",
    "subtask": "The following tool was executed by the user",
}
"""The text that opencode sends in place of these parts."""
_CLEARED = {"content": "[Old tool result content cleared]"}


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
        transcript = Transcript(self, Entry([], session=identifier(row["info"].get("id"))))
        asked: list[Message] = []
        cleared: dict[str, int] = {}
        """When each old result was pruned from the history."""
        for message in row["messages"]:
            with transcript.event(dated(place, message.get("info") or {})):
                info, steps = message["info"], list[list[JsonObject]]([[]])
                transcript.settings.model = identifier(info.get("modelID")) or transcript.settings.model
                now = info.get("time", {}).get("created", 0) if info["role"] == "user" else 0
                if transcript.is_whole and (
                    pruned := {call for call, time in cleared.items() if time <= now}
                ):
                    history = [
                        m | _CLEARED if m.get("tool_call_id") in pruned else m for m in transcript.messages
                    ]
                    cleared = {call: time for call, time in cleared.items() if call not in pruned}
                    transcript.restart(history)
                for part in message["parts"]:  # Each step is a call of the model.
                    steps += [[]] * (part["type"] == "step-start")
                    steps[-1].append(part)
                    if time := part.get("state", {}).get("time", {}).get("compacted"):
                        cleared[part["callID"]] = time
                said = [each for step in steps for each in _step(info["role"], step)]
                transcript.messages += said
                if info["role"] == "user":
                    asked = said
                elif info.get("summary"):  # The history starts again from the request for it.
                    transcript.restart(asked + said)
        transcript.emit()
