"""What the readers of logged calls share, whichever API was called and whoever logged it."""

import re
from typing import Any

from eagle_train.traffic.bodies import from_body, logged_prompt
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.markers import loss
from eagle_train.traffic.messages import positions, system_prompt
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import first, identifier, nested_or_text

_TEXTS = "messages", "input", "prompt", "system", "instructions"
_PATHS = "endpoint", "path", "url", "route"
_NOT_GENERATION = re.compile(
    r"(?:\A|/v\d|:\d+|/messages|/responses|/completions)/(?:(?:de)?tokenize|count_tokens|input_tokens|embed|embeddings"
    r"|rerank|score|classify|pooling|moderations|render|images/\w+|audio/\w+)\Z"
)
_JSON = re.compile(
    r"""\s*\[*\{.{0,200}?(?<=["'])(?:role|content|messages|model|lc|parts|type)["']:""", re.DOTALL
)
PREFILLS = {"continue_final_message": True}
"""Anthropic's API takes an assistant's message at the end of a request for the beginning of the reply."""


def endpoint(row: Row) -> str:
    """The path of the API that the row names, if any. One that generates nothing makes it unusable."""
    if row.keys().isdisjoint(_PATHS):
        return ""
    path = str(first(row, *_PATHS) or "").partition("?")[0].rstrip("/")
    if not re.search(r"\A/|/v\d/|:\d+/", path):
        return ""
    if _NOT_GENERATION.search(path):
        raise Unusable("not_chat")
    return path


def is_completions(path: str, body: JsonObject) -> bool:
    """Whether no template was applied. Ollama's requests have a model and a prompt too, and get one."""
    if path:
        return path.endswith("/completions") and not path.endswith("/chat/completions")
    return "model" in body and body.keys().isdisjoint(("system", "options", "keep_alive"))


class CallReader(Reader):
    cut = ""
    """For a gateway or a tracer, the reason under which a request that it cut is counted."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._histories, self._waiting = sink.shelf(), sink.shelf()
        self._latest: dict[str, str] = {}

    def whole(self, logged: Any) -> Any:
        """A request that was logged as text, parsed. One that begins as JSON and does not end so was cut."""
        parsed = nested_or_text(logged)
        if (
            isinstance(parsed, str)
            and _JSON.match(parsed)
            and parsed.count("{") + parsed.count("[") > parsed.count("}") + parsed.count("]")
        ):
            raise Unusable(loss([parsed], self.cut) or self.cut)
        return parsed

    def emit_call(
        self,
        body: JsonObject,
        response: Any,
        place: Place,
        name: str = "",
        *,
        raw: bool = False,
        **known: Any,
    ) -> None:
        """`raw` says that no template was applied. `known` has fields of the entry that were logged beside it."""
        prompts = body.get("prompt")
        if isinstance(prompts, list) and len(prompts) > 1 and isinstance(prompts[0], str | list):
            for prompt in prompts:  # A batch, whose count of tokens is that of them all.
                with self.blaming(place):
                    self.emit_call(
                        body | {"prompt": prompt}, None, place, name, raw=True, **known | {"seen": 0}
                    )
            return
        if reason := loss([body[field] for field in _TEXTS if field in body], self.cut, body.get("tools")):
            raise Unusable(reason)
        is_lost = response is not None and loss([response], self.cut)
        entry = from_body(body, None if is_lost else response, raw=raw)
        response = nested_or_text(response)
        entry.seen = logged_prompt(response, body)
        for field, value in known.items():
            setattr(entry, field, value or getattr(entry, field))
        if body.get("messages") or not body.get("input"):
            self.emit(entry, place, name)
        else:
            self._emit_chained(entry, body, response, place, name)

    def _emit_chained(self, entry: Entry, body: JsonObject, response: Any, place: Place, name: str) -> None:
        """A Responses request holds only its new items. It is emitted once its history is known."""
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
        link = entry, len(system_prompt(body.get("instructions"))), own, place, name
        known = self._histories.get(parent, 1) if parent else [([], None)]
        if parent and not known:
            self._waiting.put(parent, link)
            return
        ready: list[tuple[Any, ...]] = [(link, *known[0])]
        while ready:
            (entry, instructions, own, place, name), history, session = ready.pop()
            is_answered = bool(entry.messages) and entry.messages[-1]["role"] == "assistant"
            entry.messages[instructions:instructions] = history
            entry.session = entry.session or session or own
            # The history's own turns were logged, each with its own instructions.
            entry.context_only = tuple(instructions + at for at in positions(history, "assistant"))
            if own and is_answered:
                history = entry.messages[instructions:]
                self._histories.put(own, (history, entry.session))
                ready += [(child, history, entry.session) for child in self._waiting.pop(own)]
            with self.blaming(place):
                self.emit(entry, place, name)

    def end(self) -> None:
        for _, links in self._waiting.groups():
            for _, _, _, place, _ in links:
                self.sink.skip("missing_history", place)
