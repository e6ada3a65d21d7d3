"""vLLM's request log. The lines of concurrent requests interleave, and are joined by id."""

import re
from dataclasses import dataclass

from eagle_train.records import Sampling
from eagle_train.traffic.bodies import from_body, with_settings
from eagle_train.traffic.entry import Entry, JsonObject, Place
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.rendered import from_rendered, is_cut
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import UNDECODABLE, literal, parse

_LINE = re.compile(
    r"Request (?P<body>\S+) JSON body: "
    r"|Request (?P<details>\S+) details: (?=prompt: )"
    r"|Received request (?P<params>\S+): (?=params: |prompt: )"
    r"|Generated response (?P<output>\S+)(?: \(streaming complete\))?: output: "
)
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_OUTPUT = re.compile(_STRING)
_PROMPT = re.compile(rf"prompt: ({_STRING}|None)")
_TOKEN_IDS = re.compile(r"prompt_token_ids: (\[[\d, ]+\])")
_PARAMETER = re.compile(rf"\b(\w+)=(-?\d[\d.e+-]*+|\[(?:{_STRING}|[, ])*+\])")
_ID_PREFIX = re.compile(r"\A(?:chatcmpl|cmpl)-")
_MOST_IN_FLIGHT = 4096


@dataclass
class _Flight:
    place: Place
    body: str | None = None
    details: str | None = None
    params: str | None = None
    output: str | None = None


def _reply(flight: _Flight) -> str | None:
    match = _OUTPUT.match(flight.output or "")
    text = literal(match[0]) if match and UNDECODABLE not in match[0] else None
    # Calls are logged as a summary, not as the text that was generated.
    return None if not text or text.startswith("[tool_calls: ") else str(text)


def _parameters(flight: _Flight) -> str:
    """Older releases log the prompt on the line that has the parameters."""
    params = flight.params or ""
    return params[older.end() :] if (older := _PROMPT.match(params)) else params


def _settings(flight: _Flight) -> JsonObject:
    """The first of each name: a schema or a pattern later in the line can hold any text."""
    found = dict(reversed(_PARAMETER.findall(_parameters(flight))))
    return {name: literal(found[name]) for name in found.keys() & Sampling.__dataclass_fields__.keys()}


def _from_body(flight: _Flight, logged: str) -> Entry:
    try:
        body: JsonObject = parse(logged)
    except Unusable as fault:
        raise Unusable("vllm_cut" if fault.reason == "malformed" else fault.reason) from None
    if "PoolingParams(" in (flight.params or ""):
        raise Unusable("not_chat")
    if body.get("previous_response_id"):
        raise Unusable("missing_history")
    entry = from_body(body, _reply(flight))
    entry.served = _settings(flight)
    return entry


def _from_prompt(flight: _Flight) -> Entry:
    logged = flight.details or flight.params or ""
    if UNDECODABLE in logged:
        raise Unusable("not_utf8")
    text = _PROMPT.match(logged)
    if flight.details and not text:
        raise Unusable("malformed")
    if "PoolingParams(" in _parameters(flight):
        raise Unusable("not_chat")
    prompt = literal(text[1]) if text else None
    if not prompt and (ids := _TOKEN_IDS.search(logged)):
        prompt = parse(ids[1])
    if not prompt:
        raise Unusable("vllm_no_text")
    if isinstance(prompt, str) and is_cut(prompt):
        raise Unusable("vllm_cut")
    return with_settings(from_rendered(prompt, _reply(flight)), _settings(flight))


class Vllm(Reader):
    name = "vllm"
    reads_lines = True

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._flights: dict[str, _Flight] = {}
        self._unanswered = 0
        """Bodies whose id no other line has had. `X-Request-Id` gives those lines another id."""

    def read_line(self, line: str, place: Place) -> bool:
        match = _LINE.search(line, 0, 600)
        if match is None or match.lastgroup is None:
            return False
        part, key = match.lastgroup, _ID_PREFIX.sub("", match[match.lastgroup])
        if key not in self._flights and key.removesuffix("-0") in self._flights:
            key = key.removesuffix("-0")
        flight = self._flights.get(key)
        if flight and getattr(flight, part) is not None:  # The id is in use again.
            self._flush(key)
            flight = None
        if flight is None:
            if part == "output":
                return True
            flight = self._flights[key] = _Flight(place)
            self._unanswered += part == "body"
        elif flight.body and not (flight.details or flight.params):
            self._unanswered = max(self._unanswered - 1, 0)
        setattr(flight, part, line[match.end() :])
        if part == "output":
            self._flush(key)
        if len(self._flights) > _MOST_IN_FLIGHT:
            self._flush(next(iter(self._flights)))
        return True

    def _flush(self, key: str) -> None:
        flight = self._flights.pop(key)
        if flight.body is None and self._unanswered:
            self._unanswered -= 1
            return
        with self.blaming(flight.place):
            self.emit(_from_body(flight, flight.body) if flight.body else _from_prompt(flight), flight.place)

    def end_file(self) -> None:
        for key in list(self._flights):
            self._flush(key)
        self._unanswered = 0
