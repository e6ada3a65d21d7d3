"""SGLang's request log, as JSON or as text."""

import re
from typing import Any

from eagle_train.traffic.bodies import from_body, logged_prompt, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place, Row
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.rendered import from_rendered, overlap, parse_reply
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
            body = {"add_generation_prompt": True} | row["obj"]
            if body.keys().isdisjoint(("messages", "prompt", "instructions", "max_output_tokens")):
                raise Unusable("not_chat" if "input" in body else "sglang_no_text")
            if body.get("previous_response_id"):
                raise Unusable("missing_history")
            self._waiting.append((from_body(body, raw=True), place))
            if len(self._waiting) > _MOST_IN_FLIGHT:
                self._flush(0)
        elif row["event"] == _FINISHED:
            self._finished(row["obj"], out if isinstance(out := row.get("out"), dict) else {}, place)

    def _finished(self, request: JsonObject, out: JsonObject, place: Place) -> None:
        prompt, settings = (
            request.get("text") or request.get("input_ids"),
            request.get("sampling_params") or {},
        )
        if str(request.get("rid")).startswith("HEALTH_CHECK"):
            raise Unusable("not_chat")
        reply = None if _is_cut(out.get("text")) else out.get("text")
        seen = logged_prompt({"prompt_token_ids": request.get("input_ids")}, out.get("meta_info"))
        is_whole = isinstance(prompt, str) and not _is_cut(prompt)
        scores = [overlap(entry, prompt) for entry, _ in self._waiting] if isinstance(prompt, str) else []
        if any(scores):
            self._count(_FINISHED)
            entry = self._waiting[at := scores.index(max(scores))][0]
            entry.served, entry.seen = settings, seen
            entry.messages += [parse_reply(reply)] if reply and not entry.tail else []
            entry.rendered_reply = reply if entry.rendered or entry.tail else None
            self._flush(at)
        # A whole prompt that no body has came by /generate, unless it is that of a body which was skipped.
        elif self._unfinished > len(self._waiting) * is_whole:
            self._count(_FINISHED)
        elif "embedding" in out:
            raise Unusable("not_chat")
        elif not prompt or _is_cut(prompt):
            raise Unusable("sglang_cut" if prompt else "sglang_no_text")
        else:
            structure = {"json": settings.get("json_schema"), "regex": settings.get("regex")}
            entry = with_settings(from_rendered(prompt, reply), settings | {"structured_outputs": structure})
            entry.seen = seen
            self.emit(entry, place)

    def _flush(self, at: int) -> None:
        entry, place = self._waiting.pop(at)
        with self.blaming(place):
            self.emit(entry, place)

    def end_file(self) -> None:
        while self._waiting:
            self._flush(0)
        self._unfinished = 0
