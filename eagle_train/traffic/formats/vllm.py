"""vLLM's request log. The lines of concurrent requests interleave, and are joined by id.

A body is logged on arrival. The other lines are the engine's, which sees one request for each prompt.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from eagle_train.records import Sampling
from eagle_train.traffic.bodies import from_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.rendered import from_rendered, is_cut, overlap
from eagle_train.traffic.skips import ROW_FAULTS, Unusable
from eagle_train.traffic.values import UNDECODABLE, literal, logged_object, parse, syntax_tree

_LINE = re.compile(
    r"Request (?P<body>\S+) JSON body: "
    r"|Request (?P<details>\S+) details: (?=prompt: )"
    r"|Received request (?P<params>\S+): (?=params: |prompt: )"
    r"|Generated response (?P<output>\S+)(?: \(streaming complete\))?: output: "
    r'|\(APIServer .*"POST /v1/(?P<access>chat/completions|completions|responses|messages) \S+ 200'
    r"|non-default args: .*?'max_log_len': (?P<limit>\d+)"
)
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_OUTPUT = re.compile(_STRING)
_PROMPT = re.compile(rf"prompt: ({_STRING}|None)")
_TOKEN_IDS = re.compile(r"prompt_token_ids: (\[[\d, ]+\])")
_PARAMETER = re.compile(rf"\b(\w+)=(-?\d[\d.e+-]*+|\[(?:{_STRING}|[, ])*+\])")
_STRUCTURE = re.compile(r"structured_outputs=(\w+\(.*\)), extra_args=")
_ID = re.compile(
    r"(?:(chatcmpl|cmpl|tokenize|embd|pool\w*|score|rerank|classify|generative-scoring)-)?(.*?)([-_]0)?"
)
_MOST_IN_FLIGHT, _MOST_HELD_CHARACTERS = 4096, 2**26


@dataclass
class _Flight:
    place: Place
    body: str = ""
    details: str = ""
    params: str = ""
    output: str = ""
    id: str = ""
    """The engine's."""
    item: int = 0
    """Which of the body's prompts it is."""

    @property
    def size(self) -> int:
        return len(self.body) + len(self.details) + len(self.params)

    @cached_property
    def asked(self) -> Entry:
        with suppress(*ROW_FAULTS):
            return _from_body(self, None)
        return Entry([])


def _prompt(logged: str) -> tuple[str | None, str]:
    """The prompt's text, and the rest of the line. Older releases log it on the line of the parameters."""
    if UNDECODABLE in logged:
        raise Unusable("not_utf8")
    text = _PROMPT.match(logged)
    if not text and logged.startswith("prompt: "):
        raise Unusable("malformed")
    return (literal(text[1]), logged[text.end() :]) if text else (None, logged)


def _settings(params: str) -> JsonObject:
    """The first of each name: a schema or a pattern later in the line can hold any text."""
    found = dict(reversed(_PARAMETER.findall(params)))
    return {name: literal(found[name]) for name in found.keys() & Sampling.__dataclass_fields__.keys()}


def _from_body(flight: _Flight, reply: str | None) -> Entry:
    try:
        body: JsonObject = parse(flight.body)
    except Unusable as fault:
        raise Unusable("vllm_cut" if fault.reason == "malformed" else fault.reason) from None
    if body.get("previous_response_id"):
        raise Unusable("missing_history")
    if isinstance(prompts := body.get("prompt"), list) and type(prompts[0]) is not int:
        body["prompt"] = prompts[flight.item]
    for tool in (
        body.get("tools") or ()
    ):  # Of a Responses tool, the template gets `strict` even if it is false.
        if tool.get("type") == "function" and "function" not in tool:
            tool["function"] = {name: tool.pop(name) for name in list(tool) if name != "type"}
    return from_body({"add_generation_prompt": True} | body, reply, raw=True)


def _entry(flight: _Flight, limit: int | None) -> Entry:
    """From the body where that gives the whole request, and else from the rendered prompt."""
    params = _prompt(flight.params)[1]
    kind = (_ID.fullmatch(flight.id) or "  ")[1]
    if kind not in (None, " ", "chatcmpl", "cmpl") or re.search(r"\A(?:, )?params: (?:None|Pooling)", params):
        raise Unusable("not_chat")
    match = _OUTPUT.match(flight.output)
    reply = literal(match[0]) if match and UNDECODABLE not in match[0] else None
    if reply and (reply.startswith("[tool_calls: ") or len(reply) == limit):  # Calls are logged as a summary.
        reply = None
    text, rest = _prompt(flight.details or flight.params)
    ids = parse(match[1]) if (match := _TOKEN_IDS.search(rest)) else None
    ids = None if ids and len(ids) == limit else ids
    try:
        if not flight.body:
            raise Unusable("vllm_cut" if limit and flight.details else "vllm_no_text")
        entry = _from_body(flight, reply)
        entry.served = _settings(params)
    except Unusable as fault:
        if fault.reason not in ("vllm_no_text", "vllm_cut", "missing_history") or not (text or ids):
            raise
        if text and (len(text) == limit or (kind != "cmpl" and is_cut(text))):
            raise Unusable("vllm_cut") from None
        settings = _settings(params) | {"add_special_tokens": kind == "cmpl"}
        if match := _STRUCTURE.search(params):
            settings["structured_outputs"] = logged_object(syntax_tree(match[1]))
        entry = with_settings(from_rendered(text or ids or "", reply), settings)
    entry.seen = ids
    return entry


class Vllm(Reader):
    name = "vllm"
    reads_lines = True

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._flights: dict[str, _Flight] = {}
        self._unclaimed: dict[str, _Flight] = {}
        """Bodies that the engine has not been seen to take."""
        self._held = self._engine_line = self._taken = 0
        self._limit: int | None = None
        self._accessed: list[Place] = []

    def read_line(self, line: str, place: Place) -> bool:
        match = _LINE.search(line, 0, 600 if "non-default args" not in line[:200] else len(line))
        if match is None or (part := match.lastgroup) is None:
            return False
        given, text = match[part], line[match.end() :]
        key = (_ID.fullmatch(given) or "   ")[2]
        if part == "limit":
            self._limit = int(given)
        elif part == "access":
            self._accessed += [place] * (not self._engine_line and not self._flights)
        elif part == "output":
            if key in self._flights:
                self._flights[key].output = text
                self._flush(key)
        elif part != "body":
            self._engine_line = place.line
            with self.blaming(place):
                self._engine(key, given, part, text, place)
        elif given not in (
            "N/A",
            "None",
        ):  # /tokenize and batches of chats, which the engine's lines stand for.
            self._unclaimed[key] = self._hold(key, _Flight(place, text))
        while len(self._flights) > _MOST_IN_FLIGHT or self._held > _MOST_HELD_CHARACTERS:
            self._flush(next(iter(self._flights)))
        return True

    def _hold(self, key: str, flight: _Flight) -> _Flight:
        if key in self._flights:  # The id is in use again.
            self._flush(key)
        self._flights[key] = flight
        self._held += flight.size
        return flight

    def _engine(self, key: str, given: str, part: str, text: str, place: Place) -> None:
        flight = self._flights.get(key)
        if flight and flight.id and given == f"{flight.id}_0":  # A Responses request is logged under both.
            return
        if flight is None or getattr(flight, part):
            flight = self._hold(key, self._begin(given, text, place))
        self._unclaimed.pop(key, None)
        self._held += len(text)
        flight.id = given
        setattr(flight, part, text)

    def _begin(self, given: str, text: str, place: Place) -> _Flight:
        """For a request whose id no body has: a later prompt of a batch, or one named by `X-Request-Id`."""
        batch, _, item = given.removeprefix("cmpl-").rpartition("-")
        if given.startswith("cmpl-") and item.isdigit() and int(item) and batch in self._flights:
            return _Flight(place, self._flights[batch].body, item=int(item))
        if not self._unclaimed or given.startswith("tokenize-"):
            return _Flight(place)
        prompt, key = _prompt(text)[0], next(reversed(self._unclaimed))
        if prompt:
            score, key = max((overlap(each.asked, prompt), key) for key, each in self._unclaimed.items())
            if not score:
                return _Flight(place)
        elif sum(each.place.line > self._taken for each in self._unclaimed.values()) > 1:
            # One of several was taken. None of them can be given this line's sampling, or its reply.
            self._unclaimed.pop(key).id = given
            return _Flight(place, item=-1)
        self._taken = place.line
        del self._unclaimed[key]
        self._held -= self._flights[key].size
        return self._flights.pop(key)

    def _flush(self, key: str) -> None:
        flight = self._flights.pop(key)
        self._held -= flight.size
        with self.blaming(flight.place):
            if self._unclaimed.pop(key, None) and self._engine_line > flight.place.line:
                raise Unusable("failed_request")
            if flight.item >= 0:
                self.emit(_entry(flight, self._limit), flight.place)

    def end_file(self) -> None:
        for place in () if self._engine_line or self._flights else self._accessed:
            self.sink.skip("vllm_no_text", place)
        for key in list(self._flights):
            self._flush(key)
        self._engine_line, self._taken, self._limit, self._accessed = 0, 0, None, []
