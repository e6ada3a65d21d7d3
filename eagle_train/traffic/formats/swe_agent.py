"""SWE-agent and mini-swe-agent trajectories. A row is a session."""

from typing import Any

from eagle_train.files import digest
from eagle_train.records import Message
from eagle_train.traffic.bodies import read_reply, with_extra_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.messages import positions, read_messages
from eagle_train.traffic.values import nested


def _messages(logged: Any) -> list[Message]:
    return read_messages(
        raw for raw in nested(logged) or () if not raw.get("is_demo") and raw.get("role") != "exit"
    )[0]


def _settings(row: Row) -> JsonObject:
    model = ((nested(row.get("replay_config")) or {}).get("agent") or {}).get("model") or {}
    mini = ((nested(row.get("info")) or {}).get("config") or {}).get("model") or {}
    more = model.get("completion_kwargs") or mini.get("model_kwargs") or {}
    return {
        "model": model.get("name") or mini.get("model_name"),
        "temperature": model.get("temperature"),
        "top_p": model.get("top_p"),
        **with_extra_body(more),
    }


class SweAgent(Reader):
    name = "swe-agent"
    signatures = ({"trajectory", "history"}, {"trajectory", "info"}, {"messages", "trajectory_format"})

    def read(self, row: Row, place: Place) -> None:
        history = _messages(row.get("history") or row.get("messages"))
        steps = [step for step in nested(row.get("trajectory")) or () if any(step.get("query") or ())]
        settings = _settings(row) | {"session_id": digest(history or steps)[:16]}
        if not steps:
            self.emit(with_settings(Entry(history), settings), place)
        # A step's query is the exact input. It differs from the history where old observations were elided.
        for step in steps:
            with self.blaming(place):
                query = _messages(step["query"])
                reply = history[len(query) : len(query) + 1]
                if (
                    history[len(query) - 1 : len(query)] != query[-1:]
                    or not reply
                    or reply[0]["role"] != "assistant"
                ):
                    reply = read_reply(step.get("response"))
                earlier = positions(query, "assistant")
                self.emit(with_settings(Entry(query + reply, context_only=earlier), settings), place)
