"""One bad request is skipped. Many in a row mean that something is wrong, and stop the run."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from eagle_train.errors import EagleTrainError
from eagle_train.records import Features, Sample, Skip
from eagle_train.teacher.interface import NOT_FINITE

WINDOW = 50
MOST_FAULTS = 10

Result = TypeVar("Result", bound=Sample | Features | Skip)


def watch_faults(
    results: Iterator[Result], success: type, blame: Callable[[str], str | None] = str
) -> Generator[Result, None, None]:
    """Pass results on, and raise once the latest requests hold too many faults.

    `blame` maps a key to what counts as one fault however often it fails, or to None if it does not count.
    """
    latest: deque[Skip | None] = deque(maxlen=WINDOW)
    try:
        for result in results:
            yield result
            if isinstance(result, success):
                latest.append(None)
            elif isinstance(result, Skip) and (not result.permanent or result.reason == NOT_FINITE):
                latest.append(result)
            reasons = {blame(skip.key): skip.reason for skip in latest if skip and blame(skip.key)}
            if (faults := Counter(reasons.values())).total() > MOST_FAULTS:
                raise EagleTrainError(
                    f"{faults.total()} of the latest requests failed, most because {faults.most_common(1)[0][0]}",
                    "Finished replies are kept. Check the target or its server's log, then run the same command.",
                )
    finally:
        if isinstance(results, Generator):
            results.close()
