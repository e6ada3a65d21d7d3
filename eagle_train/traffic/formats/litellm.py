"""LiteLLM's standard logging payload and its spend logs."""

import re
from typing import Any

from eagle_train.traffic.bodies import from_body, session_of
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.exchange import ChainReader
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import encode, identifier, nested, nested_or_text

_CUT = re.compile(rb"litellm_truncated skipped \d+")
_CHAT_CALLS = ("completion", "responses", "messages")


def _loss(value: Any) -> str | None:
    logged = encode(value)
    if b'"redacted-by-litellm"' in logged:
        return "litellm_redacted"
    return "litellm_cut" if _CUT.search(logged) else None


class LiteLLM(ChainReader):
    name = "litellm"
    signatures = ({"call_type", "messages"}, {"call_type", "spend"}, {"proxy_server_request"})

    def read(self, row: Row, place: Place) -> None:
        call_type = (row.get("call_type") or "completion").lower()
        if not any(word in call_type for word in _CHAT_CALLS):
            raise Unusable("not_chat")
        if (row.get("status") or "success").lower() != "success":
            raise Unusable("failed_request")
        if str(row.get("cache_hit")).lower() == "true":
            raise Unusable("cache_hit")

        body = nested(row.get("proxy_server_request")) or {}
        body = body.get("body") or body
        if body.keys().isdisjoint(("messages", "input", "prompt")):
            logged = nested_or_text(row.get("messages"))
            if not logged:
                raise Unusable("litellm_no_text")
            field = (
                "input" if "responses" in call_type else "prompt" if isinstance(logged, str) else "messages"
            )
            request = logged if isinstance(logged, dict) else {field: logged}
            body = {**(nested(row.get("model_parameters")) or {}), **request}
        if reason := _loss(
            [body.get(name) for name in ("messages", "input", "prompt", "system", "instructions", "tools")]
        ):
            raise Unusable(reason)

        response = nested_or_text(row.get("response"))
        is_lost = _loss(response) is not None
        entry = from_body(body, None if is_lost else row.get("response"))
        entry.session = session_of(row) or entry.session
        entry.model = identifier(row.get("model")) or entry.model
        self.emit_chained(entry, body, None if is_lost else response, place)
