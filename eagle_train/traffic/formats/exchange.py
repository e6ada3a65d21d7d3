"""A request beside its response, in the Responses, Anthropic Messages or Chat Completions API."""

from typing import Any

from eagle_train.traffic.bodies import logged_prompt, session_of
from eagle_train.traffic.entry import JsonObject, Place, Row
from eagle_train.traffic.formats.calls import CallReader, is_completions
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested_or_text


def _api(body: JsonObject, response: Any) -> str:
    if body.get("input"):
        return "openai-responses"
    if "system" in body or (isinstance(response, dict) and response.get("type") == "message"):
        return "anthropic-messages"
    return "openai-chat" if body.get("messages") else "prompt-completion"


class Exchange(CallReader):
    cut = "logger_cut"

    def claims(self, fields: frozenset[str]) -> bool:
        return "request" in fields or ("input" in fields and fields.isdisjoint(("prompt", "question")))

    def read(self, row: Row, place: Place) -> None:
        request = self.whole(row["request"]) if "request" in row else row
        response = row.get("response", row.get("output"))
        if isinstance(request, str):
            body, raw = {**row, "prompt": request}, is_completions(row)
        else:
            body = self.whole(request.get("body")) or request
            raw = is_completions(row) or is_completions(request) or "model" in body
        if "embed" in str(body.get("model")) or "encoding_format" in body:
            raise Unusable("not_chat")
        if isinstance(response, dict) and "body" in response:
            response = response["body"]
        if isinstance(response, dict) and {"tokens", "max_model_len"} <= response.keys():
            raise Unusable("not_chat")
        items = nested_or_text(body.get("input"))
        if isinstance(items, list) and items and isinstance(items[0], dict) and "role" in items[0]:
            body = {**body, "input": items}
        known = {"session": session_of(body) or session_of(row), "seen": logged_prompt(row)}
        self.emit_call(body, response, place, _api(body, response), raw=raw, **known)
