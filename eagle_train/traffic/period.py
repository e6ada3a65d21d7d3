"""Keep to the requests of a period."""

from dataclasses import replace

import numpy as np

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.moments import moment
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic.arrays import find
from eagle_train.traffic.index import Index
from eagle_train.traffic.times import as_text

NAME_IT = "Give each row a `timestamp` in ISO 8601, or name its field in traffic.fields.time."


class NothingInPeriod(InputError):
    """The logs are sound, and have no request of that time."""


def within(index: Index, settings: TrafficSettings, now: float) -> Index:
    """The turns outside it are no longer wanted. They stay as history, and so conversations fold as before."""
    if not (settings.since or settings.until):
        return index
    since = moment(settings.since, now) if settings.since else 0
    until = moment(settings.until, now) if settings.until else np.inf
    if since >= until:
        raise InputError(f"--since {settings.since} is not before --until {settings.until}", "Swap them.")
    time = index.time
    if len(undated := np.flatnonzero(time[index.last] == 0)):
        place = index.place(int(undated[0]))
        cause = (
            f"{len(undated):,} rows, from {place.file.name}:{place.line} on, have no time that can be read"
        )
        if not time.any():
            raise InputError(f"{cause}, so --since and --until cannot choose", NAME_IT)
        log.warning("%s, so --since and --until leave them out. %s", cause, NAME_IT)
    inside = (time > 0) & (time >= since) & (time < until)
    # A turn that is also logged by itself was asked then, and not when a later request repeated it.
    repeats = find(np.sort(index.history[index.last][~inside[index.last]]), index.history) >= 0
    repeats[index.last] = False
    if not (wanted := index.wanted & inside & ~repeats).any():
        first, last = (as_text(int(each)) for each in (time[time > 0].min(), time.max()))
        cause = f"No request is within --since and --until: the traffic runs from {first} to {last}"
        raise NothingInPeriod(cause, "Widen the period.")
    return replace(index, wanted=wanted)
