"""The writing system of a request, as a label that gives none of its text away."""

import unicodedata
from collections import Counter

from eagle_train.records import Request

UNKNOWN = "Other"
SCRIPTS = {"CJK": "Han", "HIRAGANA": "Kana", "KATAKANA": "Kana"} | {
    name.upper(): name
    for name in (
        "Latin",
        "Cyrillic",
        "Greek",
        "Arabic",
        "Hebrew",
        "Devanagari",
        "Bengali",
        "Tamil",
        "Thai",
        "Hangul",
    )
}


def writing_system_of(request: Request) -> str:
    """By the end of the last user message."""
    said = (message.get("content") for message in reversed(request.messages) if message["role"] == "user")
    text = request.rendered if isinstance(request.rendered, str) else next(said, None) or ""
    names = (unicodedata.name(letter, "").partition(" ")[0] for letter in text[-200:] if letter.isalpha())
    counts = Counter(SCRIPTS.get(name, UNKNOWN) for name in names)
    return counts.most_common(1)[0][0] if counts else UNKNOWN
