"""Langfuse observations, from its exports or its API, by themselves or within their traces."""

import re
from typing import Any

from eagle_train.traffic.bodies import logged_prompt, session_of
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.otlp import typed_value
from eagle_train.traffic.formats.traced import Tracer
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.times import dated
from eagle_train.traffic.values import identifier, nested, nested_or_text, with_field_names

_AROUND_CALLS = re.compile(r"ai\.\w+")
"""Vercel's SDK has a generation around those of its calls. It stands for them only where they are missing."""


def _seen(row: Row) -> Any:
    """Langfuse counts cached input apart from the rest."""
    usage = nested(row.get("usage_details")) or nested(row.get("usage")) or {}
    counts = [count for name, count in usage.items() if "input" in name and type(count) is int]
    return sum(counts) or logged_prompt(usage, row)


class Langfuse(Tracer):
    name, cut, no_text = "langfuse", "langfuse_cut", "langfuse_no_text"
    signatures = (
        {"type", "trace_id", "start_time"},
        {"type", "input", "trace_id"},
        {"type", "model_parameters"},
        {"id", "timestamp", "observations"},
    )

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._outer, self._parents = sink.shelf(), sink.shelf()

    def read(self, row: Row, place: Place) -> None:
        for observation in nested(row.get("observations")) or () if "type" not in row else [row]:
            with self.blaming(place):
                if isinstance(observation, str):  # A list of traces has only their observations' ids.
                    raise Unusable(self.no_text)
                self._observation(with_field_names(observation), session_of(row), dated(place, observation))

    def _observation(self, row: Row, session: str | None, place: Place) -> None:
        if (kind := row["type"].upper()) == "EMBEDDING":
            raise Unusable("not_chat")
        if kind != "GENERATION":
            return
        if str(row.get("level")).upper() == "ERROR":
            raise Unusable("failed_request")
        if parent := identifier(row.get("parent_observation_id")):
            self._parents.put(parent, None)
        if _AROUND_CALLS.fullmatch(str(row.get("name"))):
            self._outer.put(str(row.get("id")), (row, session, place))
        else:
            self._generation(row, session, place)

    def _generation(self, row: Row, session: str | None, place: Place) -> None:
        metadata = nested_or_text(row.get("metadata"))
        beside = metadata if isinstance(metadata, dict) else {}
        settings = {name: beside.get(name) for name in ("tools", "response_format")}
        settings |= {"name": row.get("name"), "provider": beside.get("ls_provider")}
        for name, value in with_field_names(nested(row.get("model_parameters")) or {}).items():
            is_typed = isinstance(value, str) and value.startswith(('{"arrayValue"', '{"intValue"'))
            settings[name] = typed_value(nested(value)) if is_typed else value
        model = identifier(row.get("provided_model_name") or row.get("model"))
        known = {"session": session_of(row) or session, "model": model, "seen": _seen(row)}
        self.emit_trace(row.get("input"), settings, row.get("output"), place, **known)

    def end(self) -> None:
        for key, waiting in self._outer.groups():
            for row, session, place in waiting:
                with self.blaming(place):
                    if self._parents.get(key, 1):
                        raise Unusable("duplicate")
                    self._generation(row, session, place)
        super().end()
