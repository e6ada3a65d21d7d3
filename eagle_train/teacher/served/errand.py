"""One task in the pool: where it may be tried next, and when it is itself to blame."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from eagle_train.teacher.served.attempt import Attempt
from eagle_train.teacher.served.health import Health
from eagle_train.teacher.served.http import Fault, Refused, Transient, Unreachable, back_off

MOST_OUTAGES = 5
"""A task that was on a server at so many of its failures may be their cause."""


class Try(Attempt):
    def __init__(self, errand: "Errand", health: Health) -> None:
        super().__init__()
        self.errand, self.health, self.began = errand, health, time.monotonic()
        self.error: BaseException | None = None
        self.server_passed = False
        """Its check, after a fault."""
        self.won = False
        """It was the first to give a result. Only its results are passed on."""

    def sign_of_work(self) -> None:
        self.health.heard(self)

    def may_answer(self) -> bool:
        """While it may, a copy on the same server would only double the work."""
        in_time = time.monotonic() - self.began < self.health.server.settings.timeout
        return self.since is not None and self.health.vanished < self.began and in_time


@dataclass(eq=False)
class Errand:
    number: int
    task: Any
    tries: list[Try] = field(default_factory=list)
    """Those whose threads still run. To refer to any other would keep its states until Python collects cycles."""
    answered: bool = False
    faults: list[tuple[Health, Fault]] = field(default_factory=list)
    """On servers that passed their check."""
    outages: int = 0
    not_before: float = 0.0

    def choices(self, up: list[Health]) -> list[Health]:
        """The servers that have failed it least. One that has failed it gets it again only after a pause."""
        taken = {attempt.health for attempt in self.tries if attempt.may_answer()}
        failures = Counter(health for health, _ in self.faults)
        fewest = min((failures[each] for each in up if each not in taken), default=0)
        if fewest and time.monotonic() < self.not_before:
            return []
        return [each for each in up if each not in taken and failures[each] == fewest]

    def deserves_another(self, attempt: Try, fault: Fault, up: list[Health]) -> bool:
        """Count the fault, and say whether the task is tried again."""
        if not attempt.server_passed:
            self.outages += not isinstance(fault, Unreachable)
            return self.outages < MOST_OUTAGES
        self.faults.append((attempt.health, fault))
        self.not_before = time.monotonic() + back_off(len(self.faults))
        if isinstance(fault, Transient) and len(self.faults) <= attempt.health.server.settings.retries:
            return True
        # Before the request is blamed, a second server has its say.
        on_one_server = len(dict(self.faults)) == 1
        return (
            on_one_server
            and any(each is not attempt.health for each in up)
            and not isinstance(fault, Refused)
        )
