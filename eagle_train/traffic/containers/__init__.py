"""From a file to its rows, whatever holds them. The content decides; the name is only a hint."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from eagle_train.errors import InputError
from eagle_train.traffic.containers import arrow, json_text, table
from eagle_train.traffic.containers.paths import HUB
from eagle_train.traffic.containers.streams import decode, open_bytes
from eagle_train.traffic.entry import File
from eagle_train.traffic.skips import Unusable


def read_rows(file: File, is_header: table.IsHeader) -> Iterator[tuple[int, Any]]:
    """Each row's line, with its value, the fault that kept it from being read, or a line of plain text."""
    if file.name.startswith(HUB):
        yield from arrow.hub_rows(file.name)
        return
    with open_bytes(file.name) as data:
        if data.peek().startswith(arrow.MAGICS):
            yield from arrow.file_rows(file.name, data)
            return
        text, preview = decode(file.name, data)
        named_table = not {".csv", ".tsv"}.isdisjoint(PurePath(file.name.lower()).suffixes)
        is_json = preview.lstrip().startswith(("{", "["))
        if (named_table or not is_json) and (header := table.find_header(preview, is_header)):
            rows = table.rows(text, header)
        elif named_table and not is_json and preview.strip():
            raise InputError(
                f"{file.name} has no header row with a known column, such as messages or prompt",
                "Add one, or name your columns under traffic.fields in the recipe.",
            )
        elif json_text.is_document(preview):
            rows = json_text.document_rows(text)
        else:
            rows = json_text.line_rows(text)
        line = 0
        for line, value in rows:
            yield line, value
        if data.raw.damaged:
            yield line + 1, Unusable("damaged_file")
