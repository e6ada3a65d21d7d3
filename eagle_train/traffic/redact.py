"""Replace secrets, e-mail addresses, phone numbers and card numbers by placeholders.

Every pattern is anchored and bounded, so that time stays linear in the length of the text.
"""

import re
from typing import Any

from eagle_train.traffic.entry import Entry
from eagle_train.traffic.skips import Unusable

SECRET = "[SECRET]"
_SECRET_NAME = (
    r"(?:password|passwd|secret|api[_-]?key|(?:access|secret|private)[_-]?key|(?:access|auth|api)[_-]?token)"
)
_SECRET_FIELD = re.compile(_SECRET_NAME + r"\Z", re.IGNORECASE)
_PATTERNS = [
    (re.compile(pattern, re.ASCII), replacement)
    for pattern, replacement in (
        (
            r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]{0,30}PRIVATE KEY-----)?",
            SECRET,
        ),
        (
            r"(?<![\w-])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza)[\w-]{16,}",
            SECRET,
        ),
        (r"\bhf_[A-Za-z0-9]{30,}|\bA[KS]IA[A-Z0-9]{16}\b", SECRET),
        (r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*", SECRET),
        (r"(?i)(\bbearer )[\w.~+/=-]{16,}", r"\1" + SECRET),
        (r"(://[^\s:/@]{0,100}:)[^\s/@]{1,200}(?=@)", r"\1" + SECRET),
        (rf"""(?i)({_SECRET_NAME}["']? ?[:=] ?["'])[^"'\n]{{4,200}}(?=["'])""", r"\1" + SECRET),
        # Unquoted, a value must hold a digit: `password = read_password()` is code.
        (
            rf"""(?i)({_SECRET_NAME}(?: ?[:=] ?| is ))(?=[^\s"'<(]{{0,200}}\d)[^\s"'<(,;]{{6,200}}""",
            r"\1" + SECRET,
        ),
        (r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}\.[A-Za-z]{2,24}", "[EMAIL]"),
    )
]
_CARD = re.compile(
    r"(?<![\w-])(?<!\d\.)[2-6]\d{3}(?:\d{9,15}|[ -]\d{6}[ -]\d{4,5}|(?:[ -]\d{4}){3})(?![\w-])", re.ASCII
)
_PHONE = re.compile(
    r"(?<![\w+-])(?<!\d\.)(?:"
    r"\+[1-9](?:[ .()-]{0,2}\d){7,14}"  # International
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[ .-]\d{4}|[2-9]\d\d \d{3} \d{4}"  # North American
    r"|0[1-9](?:[ -]?\d){8,10}"  # With a trunk prefix
    r"|1[3-9]\d{9}"  # Chinese mobile
    r")(?![\w-]|[.:]\d)",
    re.ASCII,
)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return sum(sum(divmod(digit * (1 + position % 2), 10)) for position, digit in enumerate(digits)) % 10 == 0


def redact_text(text: str) -> str:
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    text = _CARD.sub(lambda match: "[CARD]" if _passes_luhn(match[0]) else match[0], text)
    return _PHONE.sub("[PHONE]", text)


def _redacted(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {redact_text(key): _redacted(element, key) for key, element in value.items()}
    if isinstance(value, list):
        return [_redacted(element) for element in value]
    if type(value) not in (str, int) or value == "":
        return value
    text = SECRET if _SECRET_FIELD.search(name) else redact_text(str(value))
    return value if text == str(value) else text


def redact(entry: Entry) -> None:
    if isinstance(entry.rendered, list):
        raise Unusable("token_ids_only")
    for name in ("messages", "tail", "tools", "template_kwargs", "options", "rendered", "rendered_reply"):
        if (redacted := _redacted(getattr(entry, name))) != getattr(entry, name):
            setattr(entry, name, redacted)
            entry.seen = None
    if isinstance(entry.seen, list):  # Ids are text, and a template may add to what was redacted.
        entry.seen = len(entry.seen)
    if "stop" in entry.sampling:
        entry.sampling = {**entry.sampling, "stop": _redacted(entry.sampling["stop"])}
