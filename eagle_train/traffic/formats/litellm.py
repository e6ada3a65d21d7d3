"""LiteLLM's standard logging payload and its spend logs."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

from eagle_train.traffic.bodies import logged_prompt, session_of
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.calls import PREFILLS, CallReader
from eagle_train.traffic.formats.traced import as_prompt
from eagle_train.traffic.skips import ROW_FAULTS, Unusable
from eagle_train.traffic.values import identifier, nested

_CHAT_CALLS = ("completion", "responses", "messages")


def _with_own_id(logged: Any) -> Any:
    """A Responses answer is logged under an id that wraps the server's, and the next request with the server's."""
    with suppress(*ROW_FAULTS):
        response = nested(logged)
        _, own = b64decode(response["id"].removeprefix("resp_")).decode().split(";response_id:")
        return response | {"id": own}
    return logged


class LiteLLM(CallReader):
    name, cut = "litellm", "litellm_cut"
    signatures = ({"call_type", "messages"}, {"call_type", "spend"}, {"proxy_server_request"})

    def read(self, row: Row, place: Place) -> None:
        call_type = (row.get("call_type") or "completion").lower()
        if not any(word in call_type for word in _CHAT_CALLS):
            raise Unusable("not_chat")
        if (row.get("status") or "success").lower() != "success":
            raise Unusable("failed_request")
        if str(row.get("cache_hit")).lower() == "true":
            raise Unusable("cache_hit")

        body, raw = nested(self.whole(row.get("proxy_server_request"))) or {}, "text_completion" in call_type
        body = body.get("body") or body
        if body.keys().isdisjoint(("messages", "input", "prompt")):
            logged = self.whole(row.get("messages"))
            if not logged:
                raise Unusable("litellm_no_text")
            field = (
                "input" if "responses" in call_type else "prompt" if isinstance(logged, str) else "messages"
            )
            request = logged if isinstance(logged, dict) else {field: logged}
            body = {**(nested(row.get("model_parameters")) or {}), **request}
        if "anthropic" in f"{call_type} {row.get('custom_llm_provider')}":
            body = PREFILLS | body
        if previous := body.get("previous_response_id"):
            body["previous_response_id"] = _with_own_id({"id": previous})["id"]
        known = {
            "session": session_of(row),
            "model": identifier(row.get("model")),
            "seen": logged_prompt(row),
        }
        self.emit_call(
            as_prompt(body) if raw else body, _with_own_id(row.get("response")), place, "", raw=raw, **known
        )
