"""OpenAI chat requests and fine-tuning rows, and tables with one message a row."""

from eagle_train.traffic.bodies import session_of
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.calls import CallReader, endpoint
from eagle_train.traffic.messages import unpacked
from eagle_train.traffic.rows import bodies_of, turn_times
from eagle_train.traffic.times import time_of
from eagle_train.traffic.values import identifier


class Chat(CallReader):
    name = "openai-chat"
    signatures = ({"messages"},)

    def read(self, row: Row, place: Place) -> None:
        endpoint(row)  # Refuses a call that generates nothing.
        for body in bodies_of(row):
            response = row if "choices" in row else body.get("rendered_reply") or body.get("response")
            if body.get("rendered_prompt"):
                prompt = {"messages": None, "input": None, "prompt": body["rendered_prompt"]}
                body = {"add_special_tokens": False} | body | prompt
            known: JsonObject = {"row_id": identifier(row.get("id")), "turn_times": turn_times(body)}
            time = 0 if body is row else time_of(body)
            self.emit_call(body, response, place, raw="rendered_prompt" in body, time=time, **known)


class MessageRows(CallReader):
    """The rows of a file that share a session id, or that have none, are one conversation."""

    name = "message-rows"
    signatures = ({"role", "content"}, {"role", "text"}, {"from", "value"})

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._shelf = sink.shelf()

    def read(self, row: Row, place: Place) -> None:
        other = (identifier(row.get(name)) for name in ("conversation", "session", "chat_id", "dialogue_id"))
        session = session_of(row) or next(filter(None, other), "")
        self._shelf.put(session, (row, place))

    def end_file(self) -> None:
        for session, rows in self._shelf.groups(take=True):
            with self.blaming(rows[0][1]):
                messages = [unpacked(row) for row, _ in rows]
                times = {at: place.time for at, (_, place) in enumerate(rows) if place.time}
                body = {"messages": messages, "session_id": session}
                self.emit_call(body, None, rows[0][1], time=rows[-1][1].time, turn_times=times)
