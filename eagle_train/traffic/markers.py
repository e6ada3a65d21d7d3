"""The marks that loggers leave where they hid or cut a text.

People and tools write marks like these too, and the model sees those. So a mark that names no logger counts only in
a gateway's or a tracer's log, and one at the end of a text only outside tool results. A whole message
of `[REDACTED]` is no prompt, whoever wrote it.
"""

import re
from typing import Any

from eagle_train.traffic.values import encode, nested_or_text

_HINTS = b"truncat", b"redact"
_LOGGERS_HINTS = (
    *_HINTS,
    b"mask",
    b"scrubbed",
    b"filtered]",
    b"omitted",
    b"dropped b",
    b'***"',
    b"@@@",
    b"<not ser",
)
"""One of these is in every mark. They are far quicker to look for than the patterns."""
_NAMED = {
    "images": re.compile(r"@@@langfuseMedia:|\[base64_data truncated"),
    "litellm_redacted": re.compile(r"\Aredacted-by-litellm\Z"),
    "litellm_cut": re.compile(
        r"litellm_truncated skipped \d|\A\[truncated by litellm\]|\.\.\.truncated by litellm.{0,60}\Z"
    ),
    "langfuse_cut": re.compile(r"\A<truncated due to size|\[TRUNCATED: Field exceeded size limit\]"),
    "langfuse_no_text": re.compile(r"\A<not serializable object"),
    "openinference_redacted": re.compile(r"\A__REDACTED__\Z"),
    "logger_cut": re.compile(r"\A\[This value has been dropped because"),
}
_HIDDEN = re.compile(
    r"REDACTED|(?i:[\[<]+(?:\w+ )?(?:redacted|masked|scrubbed|filtered|omitted)\b[^\]>]{0,60}[\]>]+"
    r"|\*+redacted\*+|redacted[-_ ]by[-_ ]\w+)"
)
_LITELLMS_END = re.compile(r"\.\.\. \(truncated \d+ chars\)\Z")
_ANY_END = re.compile(
    r"(?i)(?:[\[<(][\w,.… ]{0,30}truncated(?:[.… ]*|\W+(?:by|due|for|to|at|\D{0,20}\d).{0,40})[\]>)]"
    r"|(?:\.\.\.|…) ?truncated)[.… ]*\Z"
)
_RESULT = re.compile(r"(?i)\A(?:tool|function|tool.?message|.*(?:result|response|call_output))\Z")


def _find(value: Any, cut: str, in_result: bool) -> str | None:
    if isinstance(value, dict):
        in_result = in_result or bool(_RESULT.match(str(value.get("role") or value.get("type"))[:40]))
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, (_find(element, cut, in_result) for element in value)), None)
    if not isinstance(value, str):
        return None
    if reason := next((reason for reason, mark in _NAMED.items() if mark.search(value)), None):
        return reason
    end = value[-120:].rstrip()
    is_hidden = _HIDDEN.fullmatch(value) and (cut or (not in_result and "redacted" in value.lower()))
    if is_hidden or (cut and not in_result and value[2:] and not value.strip("*")):
        return "logger_redacted"
    is_cut = (cut == "litellm_cut" and _LITELLMS_END.search(end)) or (not in_result and _ANY_END.search(end))
    return cut if cut and is_cut else None


def loss(values: list[Any], cut: str, tools: Any = None) -> str | None:
    """The reason to skip a request with these parts, if any. `cut` is the logger's own, where one wrote them."""
    logged = encode([values, tools]).lower()
    if not any(map(logged.__contains__, _LOGGERS_HINTS if cut else _HINTS)):
        return None
    return _find(list(map(nested_or_text, values)), cut, False) or _find(nested_or_text(tools), "", True)
