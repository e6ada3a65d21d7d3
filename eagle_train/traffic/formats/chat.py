"""OpenAI chat requests and fine-tuning rows, and tables with one message a row."""

from eagle_train.traffic.bodies import from_body, session_of
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.rows import from_row
from eagle_train.traffic.values import identifier


class Chat(Reader):
    name = "openai-chat"
    signatures = ({"messages"},)

    def read(self, row: Row, place: Place) -> None:
        response = row if "choices" in row else row.get("response")
        for entry in from_row(row, response):
            entry.row_id = identifier(row.get("id"))
            self.emit(entry, place)


class MessageRows(Reader):
    """The rows of a file that share a session id, or that have none, are one conversation."""

    name = "message-rows"
    signatures = ({"role", "content"}, {"role", "text"}, {"from", "value"})

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._shelf = sink.shelf()
        self._starts: dict[str, Place] = {}

    def read(self, row: Row, place: Place) -> None:
        other = (identifier(row.get(name)) for name in ("conversation", "session", "chat_id", "dialogue_id"))
        session = session_of(row) or next(filter(None, other), "")
        self._starts.setdefault(session, place)
        self._shelf.put(session, row)

    def end_file(self) -> None:
        for session, place in self._starts.items():
            with self.blaming(place):
                self.emit(from_body({"messages": self._shelf.pop(session), "session_id": session}), place)
        self._starts.clear()
