"""vLLM's request log. The lines of concurrent requests interleave, and are joined by id.

A body is logged on arrival. The other lines are the engine's, which sees one request for each prompt.
"""

import re
from contextlib import suppress

from eagle_train.traffic.entry import Place
from eagle_train.traffic.formats.base import Reader, Sink
from eagle_train.traffic.formats.vllm_lines import Lines, split_prompt
from eagle_train.traffic.rendered import overlap
from eagle_train.traffic.skips import ROW_FAULTS, Unusable

_LINE = re.compile(
    r"Request (?P<body>\S+) JSON body: "
    r"|Request (?P<details>\S+) details: (?=prompt: )"
    r"|Received request (?P<params>\S+): (?=params: |prompt: )"
    r"|Generated response (?P<output>\S+)(?: \(streaming complete\))?: output: "
)
_SERVED = re.compile(r'"POST /v1/(?:chat/completions|completions|responses|messages) \S+ 200')
_LIMIT = re.compile(r"non-default args: .*'max_log_len': (\d+)")
_AROUND_ID = re.compile(r"\A(?:chatcmpl|cmpl|embd|pool\w*|score|rerank|classify|generative-scoring)-|[-_]0\Z")
_MOST_IN_FLIGHT, _MOST_HELD_CHARACTERS, _MOST_COMPARED = 4096, 2**26, 64


class Vllm(Reader):
    name = "vllm"
    reads_lines = True

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._flights: dict[str, Lines] = {}
        self._unclaimed: dict[str, Lines] = {}
        """Bodies that the engine has not been seen to take."""
        self._held = 0
        self._begin_file()

    def _begin_file(self) -> None:
        self._limit: int | None = None
        self._engine_line = self._served = 0
        self._server: Place | None = None

    def read_line(self, line: str, place: Place) -> bool:
        if not (match := _LINE.search(line, 0, 600)) or not (part := match.lastgroup):
            return self._chatter(line, place)
        given, text = match[part], line[match.end() :]
        key = _AROUND_ID.sub("", given)
        if part == "body":
            if given not in ("N/A", "None"):  # For /tokenize and batches of chats, the engine's lines do.
                self._unclaimed[key] = self._hold(key, Lines(place, text))
        elif part != "output":
            with self.blaming(place):
                self._engine(key, given, part, text, place)
        elif key in self._flights:
            self._flights[key].output = text
            self._flush(key)
        while len(self._flights) > _MOST_IN_FLIGHT or self._held > _MOST_HELD_CHARACTERS:
            self._flush(next(iter(self._flights)))
        return True

    def _chatter(self, line: str, place: Place) -> bool:
        self._served += bool(_SERVED.search(line, 0, 600))
        if limit := _LIMIT.search(line):
            self._limit = int(limit[1])
        if is_own := "(APIServer pid=" in line[:200]:
            self._server = self._server or place
        return is_own

    def _hold(self, key: str, flight: Lines) -> Lines:
        if key in self._flights:  # The id is in use again.
            self._flush(key)
        self._flights[key] = flight
        self._held += len(flight)
        return flight

    def _take(self, key: str) -> Lines:
        self._unclaimed.pop(key, None)
        self._held -= len(self._flights[key])
        return self._flights.pop(key)

    def _engine(self, key: str, given: str, part: str, text: str, place: Place) -> None:
        flight, self._engine_line = self._flights.get(key), place.line
        if flight is not None and given == f"{flight.id}_0":
            return  # Some releases log a Responses request under both.
        if flight is None or getattr(flight, part):
            if (flight := self._find_body(given, text, place)) is None:
                return
            self._hold(key, flight)
        self._unclaimed.pop(key, None)
        self._held += len(text)
        flight.id = given
        setattr(flight, part, text)

    def _find_body(self, given: str, text: str, place: Place) -> Lines | None:
        """For an id that no body has: a later prompt of a batch, or a request that `X-Request-Id` named."""
        batch, _, item = given.removeprefix("cmpl-").rpartition("-")
        if given.startswith("cmpl-") and item.isdigit() and int(item) and batch in self._flights:
            return Lines(place, self._flights[batch].body, item=int(item))
        waiting = list(self._unclaimed)[-_MOST_COMPARED:]
        if not waiting or given.startswith("tokenize-"):
            return Lines(place)
        if prompt := split_prompt(text)[0]:
            scores = dict.fromkeys(waiting, 0)
            for key in waiting:
                with suppress(*ROW_FAULTS):
                    scores[key] = overlap(self._unclaimed[key].asked(), prompt)
            best = max(scores, key=scores.__getitem__)
            return self._take(best) if scores[best] else Lines(place)
        # Nothing shows which body it is. One stands for it, without this line's sampling or its reply.
        del self._unclaimed[waiting[-1]]
        return None

    def _flush(self, key: str) -> None:
        is_unclaimed, flight = key in self._unclaimed, self._take(key)
        with self.blaming(flight.place):
            if is_unclaimed and self._engine_line > flight.place.line:
                raise Unusable("failed_request")
            self.emit(flight.entry(self._limit), flight.place)
            # Where the engine's lines are not in the log, the body stands for each of its prompts.
            while not flight.id and flight.item + 1 < flight.prompts:
                flight.item += 1
                self.emit(flight.entry(self._limit), flight.place)

    def end_file(self) -> None:
        if self._server and not (self._engine_line or self._flights):  # It ran without --enable-log-requests.
            for _ in range(self._served):
                self.sink.skip("vllm_no_text", self._server)
        for key in list(self._flights):
            self._flush(key)
        self._begin_file()
