"""When a request was logged, in whole seconds since 1970. It is 0 where the log does not say."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from eagle_train.recipe.moments import DAY
from eagle_train.traffic.entry import JsonObject, Place
from eagle_train.traffic.values import field_name

FIELDS = (
    *("start_time", "start_time_unix_nano", "timestamp", "@timestamp", "time", "created_at", "created", "ts"),
    *("datetime", "date", "asctime", "time_unix_nano", "observed_time_unix_nano", "time_stamp", "_time"),
)
"""The first that a row has counts."""
HOLDERS = "request", "response", "body", "record"
EARLIEST, LATEST = 10**9, 2**32
"""A number before 2001 is a duration or a counter."""
_STAMP = re.compile(
    r"""[^{'"]{0,100}?(?<![\d-])(?P<year>\d{4}[-/])?(?P<day>\d\d[-/]\d\d)[T ]"""
    r"(?P<clock>\d\d:\d\d:\d\d)(?:[.,]\d+)?(?P<zone>Z|[+-]\d\d:?\d\d)?"
)


def seconds(value: Any) -> int:
    """Of ISO 8601, which is UTC unless it has an offset, or of a count of seconds or their fractions."""
    if isinstance(value, dict):  # As loguru and opencode write it.
        value = value.get("timestamp") or value.get("created")
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(value, str) and not value.strip().replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value.strip().removesuffix(" UTC").replace("/", "-"))
            count = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        else:
            count = int(value if isinstance(value, str) and value.isdigit() else float(value))
            for _ in range(3):
                count //= 1000 if count >= LATEST else 1
        return count if EARLIEST <= count < LATEST else 0
    return 0


def as_text(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


@lru_cache(maxsize=4096)
def _telling(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    spelled = {field_name(name): name for name in names}
    return [spelled[name] for name in FIELDS if name in spelled], [
        spelled[n] for n in HOLDERS if n in spelled
    ]


def time_of(row: JsonObject, depth: int = 2) -> int:
    fields, holders = _telling(tuple(row))
    for name in fields:
        if time := seconds(row[name]):
            return time
    for name in holders if depth else ():
        if isinstance(row[name], dict) and (time := time_of(row[name], depth - 1)):
            return time
    return 0


def dated(place: Place, row: JsonObject) -> Place:
    """A row without a time of its own has that of whatever holds it."""
    return Place(place.file, place.line, time) if (time := time_of(row)) else place


def dated_line(place: Place, line: str, written: float) -> Place:
    """vLLM logs no year, so that is the last in which the day had come when the file was `written`."""
    if not (match := _STAMP.match(line)) or (place.time and not (match["year"] and match["zone"])):
        return place
    rest, year = (
        f"{match['day']}T{match['clock']}{match['zone'] or ''}",
        datetime.fromtimestamp(written, UTC).year,
    )
    if match["year"]:
        return place._replace(time=seconds(match["year"] + rest))
    times = (seconds(f"{each}-{rest}") for each in (year + 1, year, year - 1))
    return place._replace(time=next((time for time in times if 0 < time <= written + DAY), 0))
