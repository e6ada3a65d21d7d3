"""JSON and Python literals as logs hold them. Literals are parsed, never evaluated."""

import ast
import json
import re
import sys
import warnings
from functools import lru_cache
from itertools import islice
from typing import Any

import orjson

from eagle_train.traffic.entry import JsonObject
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, MAX_ROW_SYMBOLS, Unusable

UNDECODABLE = "\udcff"
"""Stands for bytes that were not valid in the file's encoding."""
MAX_LITERAL_SYMBOLS = 600_000
"""Python's parser needs hundreds of bytes for each."""

_SYMBOL = re.compile(r"""(?<!\w)(?:"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?)|\w+|\S""")
_LONG_INTEGER = re.compile(r"\d{19}")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")


def plain(value: Any) -> Any:
    """`value` in JSON's types alone, with lone surrogates, which tokenizers refuse, replaced."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {plain(str(key)): plain(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [plain(element) for element in value]
    return value if isinstance(value, int | float) else None


def is_too_large(text: str) -> bool:
    if text.isascii() or len(text) <= MAX_ROW_CHARACTERS // 8:
        return len(text) - text.endswith("\n") > MAX_ROW_CHARACTERS
    size, most = sys.getsizeof(text), 2 * MAX_ROW_CHARACTERS
    return size > most or size + len(text.encode(errors="replace")) > most


def is_too_long(text: str, most: int = MAX_ROW_SYMBOLS) -> bool:
    """Whether parsing it would take too much memory."""
    if len(text) <= most:
        return False
    if is_too_large(text):
        return True
    # Its strings may hold JSON too, as a tool call's arguments do.
    containers = text.count("{") + text.count("[")
    return containers > MAX_ROW_SYMBOLS // 2 or any(islice(_SYMBOL.finditer(text), most, None))


def syntax_tree(text: str) -> ast.expr:
    if is_too_long(text, MAX_LITERAL_SYMBOLS):
        raise Unusable("too_long")
    try:
        with warnings.catch_warnings(action="ignore"):  # They would quote the text.
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise Unusable("malformed") from None


def literal(source: str | ast.expr) -> Any:
    try:
        return plain(ast.literal_eval(syntax_tree(source) if isinstance(source, str) else source))
    except (ValueError, TypeError):
        raise Unusable("malformed") from None


def logged_object(node: ast.expr) -> Any:
    """A repr such as `Params(n=1, kind=<x>)` as a dict. What is not a literal becomes None."""
    if isinstance(node, ast.Call):
        return {keyword.arg: logged_object(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(logged_object(key)): logged_object(value) for key, value in pairs if key}
    if isinstance(node, ast.List | ast.Tuple):
        return [logged_object(element) for element in node.elts]
    try:
        return literal(node)
    except Unusable:
        return None


def _lenient(text: str) -> Any:
    if UNDECODABLE in text:
        raise Unusable("not_utf8")
    try:
        return plain(json.loads(text, strict=False))
    except RecursionError:
        raise Unusable("too_deep") from None
    except ValueError:
        return literal(text)


def parse(text: str) -> Any:
    """JSON, with what Python writes in its place: NaN, lone surrogates, or a repr."""
    if is_too_long(text):
        raise Unusable("too_long")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return _lenient(text)


def parse_exactly(text: str) -> Any:
    """As `parse`, which is faster but rounds integers of more than 64 bits."""
    return _lenient(text) if _LONG_INTEGER.search(text) and not is_too_long(text) else parse(text)


def nested(value: Any) -> Any:
    """A field that should hold a list or an object, which tables and exports store as a string."""
    if isinstance(value, str):
        return parse(value) if value.strip() else None
    return value


def nested_or_text(value: Any) -> Any:
    """A field that holds either plain text or, perhaps in a string, a list or an object."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            parsed = parse(value)
        except Unusable as fault:
            if fault.reason == "too_long":
                raise
            return value
        return parsed if isinstance(parsed, list | dict) else value
    return value


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError as error:
        if "Recursion" in str(error):
            raise Unusable("too_deep") from None
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


@lru_cache(maxsize=4096)
def field_name(name: str) -> str:
    """One spelling for `sessionId`, `Session ID` and `session_id`."""
    return _WORD_BREAK.sub("_", name.strip(" \t\ufeff\xa0")).lower()


def with_field_names(fields: JsonObject) -> JsonObject:
    return dict(zip(map(field_name, fields), fields.values(), strict=True))


def identifier(value: Any) -> str | None:
    return str(value).strip() or None if isinstance(value, str | int | float) else None


def first(fields: JsonObject, *names: str) -> Any:
    """The first of these fields that has a value."""
    for name in names:
        if (value := fields.get(name)) not in (None, ""):
            return value
    return None
