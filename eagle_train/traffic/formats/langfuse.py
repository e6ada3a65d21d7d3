"""Langfuse observations, from its exports or its API."""

from eagle_train.traffic.bodies import from_body, session_of
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import identifier, nested, nested_or_text, with_field_names


class Langfuse(Reader):
    name = "langfuse"
    signatures = (
        {"type", "trace_id", "start_time"},
        {"type", "input", "trace_id"},
        {"type", "model_parameters"},
    )

    def read(self, row: Row, place: Place) -> None:
        if row["type"].upper() != "GENERATION":
            return
        if str(row.get("level")).upper() == "ERROR":
            raise Unusable("failed_request")
        logged = nested_or_text(row.get("input"))
        body = with_field_names(nested(row.get("model_parameters")) or {})
        if isinstance(logged, dict):
            body |= {"messages": [logged]} if "role" in logged else logged
        elif isinstance(logged, list):
            is_items = any(str(item.get("type")).startswith("function_call") for item in logged)
            body["input" if is_items else "messages"] = logged
        elif isinstance(logged, str) and logged.lstrip().startswith(('[{"', '{"')):
            raise Unusable("malformed")
        else:
            body["prompt"] = logged
        if not any(body.get(name) for name in ("messages", "input", "prompt")):
            raise Unusable("langfuse_no_text")
        if body.get("previous_response_id"):
            raise Unusable("missing_history")
        entry = from_body(body, row.get("output"))
        entry.session = session_of(row)
        entry.model = identifier(row.get("provided_model_name") or row.get("model"))
        self.emit(entry, place)
