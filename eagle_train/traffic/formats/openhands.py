"""OpenHands events: a folder with one file an event, or the same joined into one file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle_train.records import Message
from eagle_train.traffic.bodies import read_reply
from eagle_train.traffic.entry import Entry, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.formats.transcript import Transcript
from eagle_train.traffic.messages import assistant, positions, read_messages, system_prompt
from eagle_train.traffic.parameters import read_sampling
from eagle_train.traffic.parts import text_of, tool_call, tool_result
from eagle_train.traffic.skips import ROW_FAULTS
from eagle_train.traffic.values import identifier, plain

_RESULTS = {
    "ObservationEvent": "observation",
    "AgentErrorEvent": "error",
    "UserRejectObservation": "rejection_reason",
}
_SHOWN = ("SystemPromptEvent", "MessageEvent", "ActionEvent", *_RESULTS)


def _settings(folder: Path) -> Entry:
    entry = Entry([], session=folder.resolve().name)
    with suppress(OSError, *ROW_FAULTS):
        llm = plain(json.loads((folder / "base_state.json").read_bytes())["agent"]["llm"])
        entry.sampling, entry.model = read_sampling(llm), identifier(llm.get("model"))
    return entry


def _observed(observation: Any) -> Any:
    if not isinstance(observation, dict):
        return observation
    shown = next((observation[name] for name in ("content", "output") if name in observation), None)
    return {name: value for name, value in observation.items() if name != "kind"} if shown is None else shown


def _messages(event: Row) -> list[Message]:
    kind = event["kind"]
    if kind == "SystemPromptEvent":
        return system_prompt(event["system_prompt"])
    if kind == "MessageEvent":
        message = event["llm_message"]
        parts = [text_of(message["content"]), text_of(event.get("extended_content"))]
        return read_messages([{**message, "content": "\n".join(filter(None, parts))}])[0]
    if kind == "ActionEvent":
        function = event["tool_call"].get("function") or event["tool_call"]
        call = tool_call(function["name"], function.get("arguments"), event["tool_call"].get("id"))
        return [assistant(text_of(event.get("thought")), text_of(event.get("reasoning_content")), [call])]
    if kind in _RESULTS:
        return [tool_result(_observed(event[_RESULTS[kind]]), event.get("tool_call_id"))]
    return []


def _older_messages(event: Row) -> list[Message]:
    """Releases before the agent SDK log `action` and `observation` rows."""
    call = event.get("tool_call_metadata")
    if event.get("action") == "system":
        return system_prompt(event["args"]["content"])
    if event.get("action") in ("message", "finish") and not call:
        role = "user" if event["source"] == "user" else "assistant"
        return [{"role": role, "content": text_of(event["args"].get("content", event.get("message")))}]
    if not call:
        return []
    if event.get("action"):
        return read_reply(call["model_response"])
    return [tool_result(event.get("content"), call["tool_call_id"])]


class OpenHands(Reader):
    name = "openhands"
    signatures = (
        {"kind", "id", "source"},
        {"action", "id", "source", "args"},
        {"observation", "id", "source", "content"},
        {"agent", "id", "workspace"},
    )

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._origin: Path | None = None
        self._transcript = Transcript(self, Entry([]))
        self._events: list[tuple[Row, Place]] = []
        self._reply_id: str | None = None

    def read(self, row: Row, place: Place) -> None:
        if "source" not in row:  # base_state.json
            return
        path = Path(place.file.name).expanduser()
        in_folder = path.parent.name == "events"
        origin = path.parent if in_folder else path
        if origin != self._origin:
            self.end()
            first_event = identifier(row["id"]) if "kind" in row else None
            settings = _settings(origin.parent) if in_folder else Entry([], session=first_event)
            self._origin, self._transcript = origin, Transcript(self, settings)
        if row.get("kind") == "Condensation":
            self._condense(row, place)
        else:
            self._events.append((row, place))
            self._add(row, place)

    def _add(self, event: Row, place: Place) -> None:
        history = self._transcript.messages
        with self._transcript.event(place):
            if "kind" in event:
                messages, reply_id = _messages(event), event.get("llm_response_id")
            else:
                messages = _older_messages(event)
                response = (event.get("tool_call_metadata") or {}).get("model_response") or {}
                reply_id = response.get("id") if event.get("action") else None
            if not (reply_id and reply_id == self._reply_id):
                history += messages
            elif "kind" in event:
                # Parallel calls are separate events of one response.
                at = positions(history, "assistant")[-1]
                calls = history[at].get("tool_calls", []) + messages[0].get("tool_calls", [])
                history[at] = assistant(history[at]["content"], history[at].get("reasoning_content"), calls)
            self._reply_id = reply_id or self._reply_id

    def _condense(self, row: Row, place: Place) -> None:
        forgotten = {"summary", *(row.get("forgotten_event_ids") or ())}
        self._events = [(event, at) for event, at in self._events if event["id"] not in forgotten]
        if row.get("summary"):
            summary = {"role": "user", "content": row["summary"]}
            shown = [at for at, (event, _) in enumerate(self._events) if event.get("kind") in _SHOWN]
            offset = [*shown[row.get("summary_offset") or 0 :], len(self._events)][0]
            self._events.insert(
                offset, ({"id": "summary", "kind": "MessageEvent", "llm_message": summary}, place)
            )
        self._transcript.restart()
        self._reply_id = None
        for event, at in self._events:
            self._add(event, at)
        self._transcript.carry()

    def end(self) -> None:
        self._transcript.emit()
        self._origin, self._events, self._reply_id = None, [], None
