"""A request beside its response, in the Responses, Anthropic Messages or Chat Completions API."""

from typing import Any

from eagle_train.traffic.bodies import from_body, session_of
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.messages import positions, system_prompt
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import identifier, nested_or_text


class ChainReader(Reader):
    """Responses requests hold only their new items. This restores their history, in any order of rows."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._histories, self._waiting = sink.shelf(), sink.shelf()
        self._latest: dict[str, str] = {}

    def emit_chained(
        self, entry: Entry, body: JsonObject, response: Any, place: Place, format_name: str = ""
    ) -> None:
        """Emit `entry`, read from `body`, as soon as its history is known."""
        if body.get("messages") or not body.get("input"):
            self.emit(entry, place, format_name)
            return
        response = nested_or_text(response)
        own = identifier(response.get("id")) if isinstance(response, dict) else None
        parent = identifier(body.get("previous_response_id"))
        conversation = body.get("conversation")
        if conversation := identifier(
            conversation.get("id") if isinstance(conversation, dict) else conversation
        ):
            own = own or f"{place}"
            entry.session, parent = conversation, parent or self._latest.get(conversation)
            self._latest[conversation] = own
        # Instructions are not inherited, so they stay out of the history.
        link = entry, len(system_prompt(body.get("instructions"))), own, place, format_name
        known = self._histories.get(parent, 1) if parent else [([], None)]
        if parent and not known:
            self._waiting.put(parent, link)
            return
        ready: list[tuple[Any, ...]] = [(link, *known[0])]
        while ready:
            (entry, instructions, own, place, format_name), history, session = ready.pop()
            entry.messages[instructions:instructions] = history
            entry.session = entry.session or session or own
            # The history's own turns were logged, each with its own instructions.
            entry.context_only = tuple(instructions + at for at in positions(history, "assistant"))
            if own:
                history = entry.messages[instructions:]
                self._histories.put(own, (history, entry.session))
                ready += [(child, history, entry.session) for child in self._waiting.pop(own)]
            with self.blaming(place):
                self.emit(entry, place, format_name)

    def end(self) -> None:
        for _, (_, _, _, place, _) in self._waiting.items():
            self.sink.skip("missing_history", place)


def _api(body: JsonObject, response: Any) -> str:
    if body.get("input"):
        return "openai-responses"
    if "system" in body or (isinstance(response, dict) and response.get("type") == "message"):
        return "anthropic-messages"
    return "openai-chat" if body.get("messages") else "prompt-completion"


class Exchange(ChainReader):
    def claims(self, fields: frozenset[str]) -> bool:
        return "request" in fields or ("input" in fields and fields.isdisjoint(("prompt", "question")))

    def read(self, row: Row, place: Place) -> None:
        body = nested_or_text(row["request"]) if "request" in row else row
        response = row.get("response", row.get("output"))
        if isinstance(body, str):
            body = {**row, "prompt": body}
        body = nested_or_text(body.get("body")) or body
        if "embed" in str(body.get("model")) or "encoding_format" in body:
            raise Unusable("not_chat")
        if isinstance(response, dict) and "body" in response:
            response = response["body"]
        items = nested_or_text(body.get("input"))
        if isinstance(items, list) and items and isinstance(items[0], dict) and "role" in items[0]:
            body = {**body, "input": items}
        entry = from_body(body, response)
        entry.session = entry.session or session_of(row)
        self.emit_chained(entry, body, response, place, _api(body, response))
