"""From a file to its rows, whatever holds them. The content decides; the name is only a hint."""

import re
from array import array
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, TextIO

from eagle_train.errors import InputError
from eagle_train.traffic.containers import arrow, json_text, table, wrappers
from eagle_train.traffic.containers.paths import HUB, LOG_NAME
from eagle_train.traffic.containers.streams import decode, lines, most_lines, open_bytes
from eagle_train.traffic.entry import File
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import UNDECODABLE

IS_LOG = object()
"""Comes in place of a row, to say that the file is a program's output, where not every line is a request."""
_MOST_WRAPPERS = 3
_JSON = re.compile(r"""\s*(?:[{\[]\s*(?:["'{\[]|$)|"\w+": )""")
_ENGINE = re.compile(
    r'\(APIServer pid=|Received request \S+: |Request \S+ JSON body: |"event": "request\.|: obj='
)


def _is_prose(preview: str) -> bool:
    is_log = _ENGINE.search(preview) or most_lines(preview, json_text.LOG_LINE.match, 0.5)
    return not (is_log or most_lines(preview, _JSON.match, 0.1))


def _prompts(text: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines(text), 1):
        if isinstance(line, Unusable):
            yield number, line
        elif prompt := line.strip(json_text.PADDING):
            yield number, Unusable("not_utf8") if UNDECODABLE in prompt else {"prompt": prompt}


def _text_rows(
    file: File, data: Any, is_header: table.IsHeader, times: "array[int]"
) -> Iterator[tuple[int, Any]]:
    kind = (match[1] or "").lower() if (match := LOG_NAME.search(file.name)) else ""
    # A folder's README or LICENSE is no list of prompts.
    may_be_prose = kind == "txt" or (not kind and not file.in_folder)
    named_table = not {".csv", ".tsv"}.isdisjoint(PurePath(file.name.lower()).suffixes)
    for layer in range(_MOST_WRAPPERS + 1):
        text, preview = decode(file.name, data)
        is_json = preview.lstrip().startswith(("{", "["))
        header = table.find_header(preview, is_header) if named_table or not is_json else None
        # Among a text file's prompts, "Summarise this, text" is no header.
        if header and not (kind == "txt" and header.line > 1 and header.delimiter not in "\t;|"):
            yield from table.rows(text, header)
            return
        if layer == _MOST_WRAPPERS or not wrappers.is_wrapped(preview):
            break
        data, may_be_prose = wrappers.unwrap(text, array("I") if layer else times), False
        yield 0, IS_LOG
    if named_table and not is_json and preview.strip():
        raise InputError(
            f"{file.name} has no header row with a known column, such as messages or prompt",
            "Add one, or name your columns under traffic.fields in the recipe.",
        )
    if json_text.is_document(preview):
        yield from json_text.document_rows(text)
    elif may_be_prose and _is_prose(preview):
        yield from _prompts(text)
    else:
        yield from json_text.line_rows(text)


def read_rows(file: File, is_header: table.IsHeader, times: "array[int]") -> Iterator[tuple[int, Any]]:
    """Each row's line, with its value, the fault that kept it from being read, or a line of plain text.

    `times` gets the time that a container runtime put before each line.
    """
    if file.name.startswith(HUB):
        yield from arrow.hub_rows(file.name)
        return
    with open_bytes(file.name) as data:
        if data.peek().startswith(arrow.MAGICS):
            yield from arrow.file_rows(file.name, data)
            return
        line = 0
        for line, value in _text_rows(file, data, is_header, times):
            yield line, value
        if data.raw.damaged:
            yield line + 1, Unusable("damaged_file")
