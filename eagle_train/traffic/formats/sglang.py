"""SGLang's request log, as JSON or as text."""

import re
from typing import Any

from eagle_train.traffic.bodies import from_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.rendered import from_rendered, parse_reply
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import UNDECODABLE, logged_object, parse, syntax_tree

_LINE = re.compile(
    r'(?P<json>\{"(?:timestamp|event)": )|(?P<body>Receive OpenAI: )(?=obj=)|(?P<end>Finish: )(?=obj=)'
)
_RECEIVED, _FINISHED = "request.received.openai", "request.finished"
_KEPT_AT_EACH_END = 1024
_TEXT_CUT = re.compile(r"""['"\]] \.\.\. ['"\[]""")
_MOST_IN_FLIGHT = 1024


def _is_cut(value: Any) -> bool:
    """Level 2 replaces the middle of a long string or list by three dots."""
    if isinstance(value, dict):
        return any(map(_is_cut, value.values()))
    if not isinstance(value, str | list):
        return False
    if value[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END] in ("...", ["..."]):
        return True
    return isinstance(value, list) and any(map(_is_cut, value))


def _overlap(entry: Entry, prompt: str) -> int:
    """How many of the entry's messages a rendered prompt shows, or 0 if it lacks one of the user's."""
    count = 0
    for message in reversed(entry.messages):
        shown = message["content"].strip() in prompt
        if not shown and message["role"] == "user":
            return 0
        count += shown + len(message["content"]) * shown
    return count


class SGLang(Reader):
    """A body and its result share no id, so a result goes to the waiting body that its prompt shows."""

    name = "sglang"
    signatures = ({"event", "obj"},)
    reads_lines = True

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._waiting: list[tuple[Entry, Place]] = []
        self._unfinished = 0

    def read_line(self, line: str, place: Place) -> bool:
        match = _LINE.search(line, 0, 300)
        if match is None or (match["json"] and '"event": "request.' not in line[:400]):
            return False
        with self.blaming(place):
            if match["json"]:
                self.read(parse(line[match.start() :]), place)
                return True
            if UNDECODABLE in line:
                raise Unusable("not_utf8")
            event = _RECEIVED if match["body"] else _FINISHED
            try:
                fields = logged_object(syntax_tree(f"event({line[match.end() :]})"))
            except Unusable:
                if self._count(event) and event == _FINISHED:
                    return True
                raise Unusable("sglang_cut" if _TEXT_CUT.search(line) else "malformed") from None
            self.read({**fields, "event": event}, place)
        return True

    def _count(self, event: str) -> bool:
        """Track the bodies without a result, and say whether there were any."""
        before = self._unfinished
        self._unfinished = max(before + (1 if event == _RECEIVED else -1), 0)
        return before > 0

    def read(self, row: Row, place: Place) -> None:
        if row["event"] == _RECEIVED:
            self._count(_RECEIVED)
            if _is_cut(row["obj"]):
                raise Unusable("sglang_cut")
            if row["obj"].keys().isdisjoint(("messages", "prompt")):
                raise Unusable("not_chat" if "input" in row["obj"] else "sglang_no_text")
            self._waiting.append((from_body(row["obj"]), place))
            if len(self._waiting) > _MOST_IN_FLIGHT:
                self._flush(0)
        elif row["event"] == _FINISHED:
            self._finished(row["obj"], row.get("out"), place)

    def _finished(self, request: JsonObject, out: Any, place: Place) -> None:
        prompt = request.get("text") or request.get("input_ids")
        reply = out.get("text") if isinstance(out, dict) and not _is_cut(out.get("text")) else None
        if self._count(_FINISHED):
            scores = (
                [_overlap(entry, prompt) for entry, _ in self._waiting] if isinstance(prompt, str) else []
            )
            if any(scores):
                at = scores.index(max(scores))
                entry = self._waiting[at][0]
                entry.served = request.get("sampling_params")
                if reply:
                    entry.messages.append(parse_reply(reply))
                    entry.rendered_reply = reply if entry.rendered else None
                self._flush(at)
        elif not prompt:
            raise Unusable("sglang_no_text")
        elif _is_cut(prompt):
            raise Unusable("sglang_cut")
        else:
            self.emit(
                with_settings(from_rendered(prompt, reply), request.get("sampling_params") or {}), place
            )

    def _flush(self, at: int) -> None:
        entry, place = self._waiting.pop(at)
        with self.blaming(place):
            self.emit(entry, place)

    def end_file(self) -> None:
        while self._waiting:
            self._flush(0)
        self._unfinished = 0
