"""A point in time, as `--since` and `--until` take it."""

import re
from datetime import UTC, datetime

DAY = 86400
_AGO = re.compile(r"(\d+(?:\.\d+)?) *(h|hours?|d|days?|w|weeks?)(?: ago)?", re.IGNORECASE)
_UNITS = {"h": 3600, "d": DAY, "w": 7 * DAY}


def moment(text: str, now: float) -> float:
    """In seconds since 1970."""
    if ago := _AGO.fullmatch(text.strip()):
        return now - float(ago[1]) * _UNITS[ago[2][0].lower()]
    try:
        given = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(
            "write a date such as 2026-03-01, a time such as 2026-03-01T14:00+02:00, or an age such as 7d"
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC).timestamp()


def date_of(day: int) -> str:
    """Of a number of days since 1970, in UTC."""
    return f"{datetime.fromtimestamp(day * DAY, UTC):%Y-%m-%d}"
