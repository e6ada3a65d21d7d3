"""JSON Lines, server logs, and JSON documents of any size."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from eagle_train.traffic.containers.envelopes import as_row
from eagle_train.traffic.containers.streams import lines, most_lines
from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, MAX_ROW_SYMBOLS, Unusable
from eagle_train.traffic.values import UNDECODABLE, is_too_long, parse, plain

PADDING = " \t\r\n\0\x1a\x1e\ufeff\xa0\u200b"
_COMMENT = r"(?://|#)[^\n]*\n|```\w*+"
_BETWEEN_ROWS = re.compile(rf"(?:[{PADDING},]+|{_COMMENT})*+")
_JSON_LIST = re.compile(r"""\[\s*(?:[\[\]{"']|//|\Z)""")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
LOG_LINE = re.compile(
    r"(?:[^\s{]{1,99} +){0,2}[^\s{]{0,99}?(?:\d\d:\d\d:\d\d|\b(?:DEBUG|INFO|WARN|WARNING|ERROR)\b)"
)
"""A time or a level among its first three words."""
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_COMMENTS = re.compile(rf"(?:[{PADDING}]+|{_COMMENT})*+")
_EXTRAS = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|//[^\n]*|,(?=\s*+[\]}])')
_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|([\[{])|([\]}])')
_decode = json.JSONDecoder(strict=False).raw_decode


def is_document(preview: str) -> bool:
    """Whether values run over several lines, or one list runs on, rather than each line being a value."""
    first, newline, rest = preview[_end(_COMMENTS, preview, 0) :].partition("\n")
    first = first.rstrip()
    if _JSON_LIST.match(first) and not first.startswith("[[["):
        return not (newline and first.endswith("]") and rest.strip(PADDING + "`"))
    if _JSON_STRING.fullmatch(first):
        return most_lines(preview, _JSON_STRING.fullmatch, 0.9)
    return first.startswith("{") and (first == "{" or (not first.endswith(("}", "},")) and _continues(rest)))


def _continues(rest: str) -> bool:
    return rest.startswith((" ", "\t", '"')) or (rest.startswith("{") and rest.rstrip().endswith("]}"))


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _json_values(line: str) -> Iterator[Any]:
    """A line holds several objects where files without a last newline were joined."""
    try:
        yield parse(line)
    except Unusable as fault:
        end = 0
        while fault.reason == "malformed" and line.startswith("{", end):
            try:
                value, end = _decode(line, end)
            except (ValueError, RecursionError):
                break
            yield plain(value)
            end = _end(_COMMENTS, line, end)
        if end < len(line):
            yield _repaired(line) if end == 0 and fault.reason == "malformed" else Unusable(fault.reason)


def line_values(line: str) -> Iterator[Any]:
    """The rows in a line, or else its text."""
    if line.startswith("{") or _JSON_LIST.match(line):
        yield from _json_values(line.removesuffix(","))
    elif line and not line.startswith(("#", "//", "```")):
        yield line


def line_rows(text: TextIO) -> Iterator[tuple[int, Any]]:
    """An object that a program printed with indents runs from a bare opening brace to a bare closing one."""
    start, indented = 0, io.StringIO()
    for number, line in enumerate(lines(text), 1):
        if isinstance(line, Unusable):
            yield number, line
        elif start and (line[0] in " \t" or line.rstrip() == "}"):
            if indented.tell() <= MAX_ROW_CHARACTERS:
                indented.write(line)
            if line[0] == "}":
                yield start, _repaired("{" + indented.getvalue())
                start = 0
        elif (line := line.strip(PADDING)) == "{" or (line.endswith(" {") and LOG_LINE.match(line)):
            if start:
                yield start, Unusable("malformed")
            start, indented = number, io.StringIO()
        else:
            for value in line_values(line):
                yield number, value
    if start:
        yield start, Unusable("malformed")


def _balanced_end(buffer: str, start: int) -> int | None:
    depth = 0
    for match in _BRACKETS.finditer(buffer, start):
        depth += bool(match[1]) - bool(match[2])
        if depth <= 0:
            return match.end()
    return None


def _repaired(source: str) -> Any:
    """A row that was typed by hand, with comments or trailing commas, or printed by Python."""
    try:
        return parse(source)
    except Unusable:
        try:
            return parse(_EXTRAS.sub(lambda match: match[1] or "", source))
        except Unusable as fault:
            return Unusable(fault.reason)


def _next_row(buffer: str, start: int, final: bool) -> tuple[Any, int] | None:
    """The row at `start` and its end, or None if the buffer stops inside it."""
    try:
        value, end = _decode(buffer, start)
        if end - start > MAX_ROW_SYMBOLS and is_too_long(buffer[start:end]):
            return Unusable("too_long"), end
        if buffer.find(UNDECODABLE, start, end) >= 0:
            return Unusable("not_utf8"), end
        if _SURROGATE_ESCAPE.search(buffer, start, end):
            value = plain(value)
        return (as_row(value) if isinstance(value, dict | list | str) else Unusable("unknown_format")), end
    except json.JSONDecodeError as error:
        if not final and (error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16):
            return None
    except (ValueError, RecursionError):
        pass
    # The next row opens at the same indent. Without line breaks, only the brackets show where.
    indent = buffer[buffer.rfind("\n", 0, start) + 1 : start]
    following = buffer.find(f"\n{indent}{{", start) if not indent.strip() else -1
    closed = _balanced_end(buffer, start) if buffer[start] in "{[" else None
    if closed and (following < 0 or closed <= following):
        return _repaired(buffer[start:closed]), closed
    return (Unusable("malformed"), following) if following >= 0 else None


def document_rows(text: TextIO) -> Iterator[tuple[int, Any]]:
    """The elements of top-level lists, and top-level objects, holding one at a time."""
    buffer, at, line = "", 0, 1
    in_list = final = False
    while True:
        start = _end(_BETWEEN_ROWS, buffer, at)
        here = line + buffer.count("\n", at, start)
        if buffer.startswith("]" if in_list else ("[", "]"), start):
            in_list, at, line = buffer[start] == "[", start + 1, here
        elif start < len(buffer) and (found := _next_row(buffer, start, final)):
            value, at = found
            yield here, value
            line = here + buffer.count("\n", start, at)
        elif is_too_long(buffer[start:]):
            yield here, Unusable("too_long_document")
            return
        elif final:
            if start < len(buffer) or in_list:
                yield here, Unusable("damaged_file")
            return
        else:
            # Keep the indent of a row that has begun.
            keep = max(at, buffer.rfind("\n", at, start))
            more = text.read(max(2**20, (len(buffer) - keep) // 4))
            line += buffer.count("\n", at, keep)
            buffer, at, final = buffer[keep:] + more, 0, not more
