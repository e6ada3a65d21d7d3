"""A request beside its response, in the Responses, Anthropic Messages or Chat Completions API."""

from typing import Any

from eagle_train.traffic.bodies import logged_prompt, session_of
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.calls import PREFILLS, CallReader, endpoint, is_completions
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested_or_text

_DATA_SETS = "prompt", "question"


def _api(body: JsonObject, response: Any) -> str:
    if body.get("input"):
        return "openai-responses"
    if "system" in body or (isinstance(response, dict) and response.get("type") == "message"):
        return "anthropic-messages"
    return "openai-chat" if body.get("messages") else "prompt-completion"


def _generates_nothing(body: JsonObject, answer: JsonObject) -> bool:
    """For a log that does not name the endpoint."""
    tokenizes = {"tokens", "max_model_len"} <= answer.keys()
    counts_tokens = answer.keys() - {"context_management"} == {"input_tokens"}
    embeds = "embed" in str(body.get("model")) or "encoding_format" in body
    return tokenizes or counts_tokens or embeds or isinstance(answer.get("data"), list)


class Exchange(CallReader):
    cut = "logger_cut"

    def claims(self, fields: frozenset[str]) -> bool:
        is_http = (
            "body" in fields and "text" not in fields and not fields.isdisjoint(("url", "path", "endpoint"))
        )
        return "request" in fields or ((is_http or "input" in fields) and fields.isdisjoint(_DATA_SETS))

    def read(self, row: Row, place: Place) -> None:
        request = self.whole(row["request"]) if "request" in row else row
        if isinstance(request, str):
            request = {**row, "prompt": request, "body": None, "system": row.get("system")}
        path, body = endpoint(row) or endpoint(request), self.whole(request.get("body")) or request
        response = row.get("response", row.get("output"))
        if isinstance(response, dict) and "body" in response:
            response = response["body"]
        answer = response if isinstance(response, dict) else {}
        if _generates_nothing(body, answer):
            raise Unusable("not_chat")
        raw = is_completions(path, body) and "done" not in answer
        if path.endswith("/messages"):
            body = PREFILLS | body
        items = nested_or_text(body.get("input"))
        if isinstance(items, list) and items and isinstance(items[0], dict) and "role" in items[0]:
            body = {**body, "input": items}
        known = {"session": session_of(body) or session_of(row), "seen": logged_prompt(row)}
        self.emit_call(body, response, place, _api(body, response), raw=raw, **known)
