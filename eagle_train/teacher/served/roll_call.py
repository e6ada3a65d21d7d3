"""Probe all servers at once, so that one that is down or hung does not hold up the others."""

import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Literal

from eagle_train.errors import InputError
from eagle_train.processes import stop_requested
from eagle_train.progress import log, waiting
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.served import health
from eagle_train.teacher.served.http import Server, Transient, pause
from eagle_train.teacher.served.probe import Probed, probe

Absence = Literal["refused", "tolerated", "awaited"]
"""What becomes of a server that does not answer. It is tolerated only beside one that does. `awaited` is for a run
under way, whose extraction servers have answered before: it waits until one of them does again."""
LATE = "it did not answer in time"


def passing_fault(error: BaseException) -> Transient | None:
    """The fault behind a probe's error, if a server that is only down or starting could have it."""
    return error.__context__ if isinstance(error.__context__, Transient) else None


def roll_call(
    servers: Sequence[Server], target: TargetSpec, absence: Absence
) -> tuple[dict[Server, Probed], dict[Server, str]]:
    """Those that answer, and the trouble of each other one."""
    outcomes: SimpleQueue[tuple[Server, Probed | Exception]] = SimpleQueue()
    found: dict[Server, Probed] = {}
    failed: dict[Server, Exception] = {}
    began = time.monotonic()
    deadline = began + servers[0].settings.timeout + health.PATIENCE

    def ask(server: Server, delay: float) -> None:
        time.sleep(delay)
        try:
            outcomes.put((server, probe(server, target)))
        except Exception as error:
            outcomes.put((server, error))

    def absent() -> list[Server]:
        return [server for server in servers if server not in found]

    def awaiting() -> bool:
        return absence == "awaited" and not any(probed.states for probed in found.values())

    for server in servers:
        threading.Thread(target=ask, args=(server, 0), daemon=True).start()
    with waiting(lambda: f"an answer from {', '.join(each.url for each in absent())}", any_rank=True):
        while any(each not in failed or awaiting() for each in absent()) and time.monotonic() < deadline:
            if stop_requested.is_set() and (failed or time.monotonic() - began > health.PATIENCE):
                raise KeyboardInterrupt
            try:
                server, outcome = outcomes.get(timeout=0.1)
            except Empty:
                continue
            if isinstance(outcome, Probed):
                found[server] = outcome
                if absence != "refused" and not awaiting():
                    deadline = min(deadline, time.monotonic() + health.PATIENCE / 4)
                continue
            if absence == "refused" or not passing_fault(outcome):
                raise outcome
            if awaiting():
                if server not in failed:
                    log.warning("%s is waited for: %s.", server.url, passing_fault(outcome))
                delay = pause((time.monotonic() - began) / 10)
                threading.Thread(target=ask, args=(server, delay), daemon=True).start()
            failed[server] = outcome

    if absent() and (not found or absence == "refused"):
        first = absent()[0]
        raise failed.get(first) or InputError(f"{first.url} cannot be used: {LATE}", "Check its log.")
    troubles = {each: str(passing_fault(failed[each])) if each in failed else LATE for each in absent()}
    return {each: found[each] for each in servers if each in found}, troubles
