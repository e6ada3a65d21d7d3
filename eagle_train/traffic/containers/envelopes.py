"""Objects that hold rows: pandas' frames, pages of an API's results, and the records of JSON logging."""

import re
from collections.abc import Iterable
from typing import Any

from eagle_train.traffic.containers.table import IsHeader
from eagle_train.traffic.entry import Row

_LOGGED = (
    "message",
    "msg",
    "log",
    "text_payload",
    "json_payload",
    "line",
    "event",
    "body",
    "payload",
    "_source",
)
CALL = re.compile(
    r"""["'](?:messages|prompt|input|conversations|resourceSpans|call_type|gen_ai\.[\w.]+)\\*["']:"""
)
"""Text that has this is no mere chatter."""


def without_loguru(row: Row) -> Row:
    """Loguru keeps a record's fields a level down, beside a `text` that would be taken for a prompt."""
    if "record" in row and "text" in row and isinstance(record := row["record"], dict):
        return {**record.get("extra", {}), "message": record["message"]}
    return row


def logged_value(row: Row) -> Any:
    """What the program gave its logger: a call, under any name, or else a line of text."""
    for name, value in row.items():
        if isinstance(value, dict) and (
            "messages" in value or (name in _LOGGED and CALL.search(repr(value)))
        ):
            return value
    return next((row[name] for name in _LOGGED if isinstance(row.get(name), str | dict)), None)


def as_row(value: Any) -> Any:
    """In a list of rows, a string is a prompt."""
    return {"prompt": value} if isinstance(value, str) else value


def frame_rows(row: Row) -> Iterable[Any] | None:
    """The rows of `DataFrame.to_json`, oriented by columns, by index or split."""
    if "columns" in row and "data" in row:
        return (dict(zip(map(str, row["columns"]), cells, strict=True)) for cells in row["data"])
    if row and all(map(str.isdigit, row)):
        return map(as_row, row.values())
    index = next(iter(row.values()), None)
    if not (isinstance(index, dict) and index):
        return None
    if not all(isinstance(column, dict) and column.keys() == index.keys() for column in row.values()):
        return None
    # A request and its response may have the same fields, too.
    if all(map(str.isdigit, index)) or (len(row) > 1 and row.keys().isdisjoint(("request", "input"))):
        return ({name: column[key] for name, column in row.items()} for key in index)
    return None


def page_rows(row: Row, is_row: IsHeader) -> Iterable[Any] | None:
    """The lists in an export, such as {"data": [...], "meta": {...}}."""
    found = [
        map(as_row, value)
        for name, value in row.items()
        if isinstance(value, list)
        and value
        and (is_row(list(value[0])) if isinstance(value[0], dict) else name in ("prompts", "questions"))
    ]
    return (element for rows in found for element in rows) if found else None
