"""Set a vLLM server that serves the head beside the prediction, and measure its speed."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.head.acceptance import Acceptance
from eagle_train.progress import log, track
from eagle_train.records import Finding, Request, Sample, Skip
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.jobs import Job
from eagle_train.teacher.served.completions import complete
from eagle_train.teacher.served.counters import Counters, read_counters
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.pool import run_all
from eagle_train.teacher.served.teacher import ServedTeacher

ROUNDS_MAY_DIFFER = 0.03
"""In float32 the counts are equal. In bfloat16 the head's near-ties flip, and mostly cancel."""
WAVES, FEWEST_TIMED = 3, 8


@dataclass(frozen=True)
class Served:
    """Replies from the servers that serve a head, and their counters for just those replies."""

    results: list[Sample | Skip]
    counted: Acceptance
    foreign_tokens: int
    version: str | None


def serving(teacher: ServedTeacher) -> list[Server]:
    return [server for server, probed in teacher.fleet.items() if probed.serves_a_head]


def _settled(server: Server) -> Counters:
    """The counters can trail the last reply by an engine step."""
    earlier = read_counters(server)
    for _ in range(10):
        time.sleep(0.2)
        if (now := read_counters(server)) == earlier:
            break
        earlier = now
    if now is None:
        raise EagleTrainError(f"{server.url} no longer shows its counters", "Check that it still runs.")
    return now


def version_of(server: Server) -> str | None:
    """An upgrade of the engine can change acceptance, so a measurement names it."""
    try:
        return str(server.json("/version", retries=0)["version"])
    except (Fault, KeyError, InputError):
        return None


def send_traffic(teacher: ServedTeacher, requests: Sequence[Request]) -> Served:
    """To the first server that serves a head."""
    server, results = serving(teacher)[0], []
    before = _settled(server)
    with track("Serving", len(requests), "requests") as advance:
        for result in watch_faults(teacher.generate(requests, [server]), Sample):
            if isinstance(result, Sample | Skip):
                results.append(result)
                advance(1)
    counters = _settled(server).since(before)
    ours = sum(len(result.reply) for result in results if isinstance(result, Sample))
    # A reply's last round can run past its end, and each check of the chat template makes one token.
    slack = len(requests) * (len(counters.acceptance.accepted) + 1)
    return Served(results, counters.acceptance, max(counters.generated - ours - slack, 0), version_of(server))


def compare(served: Served, predicted: Acceptance) -> list[Finding]:
    """By rounds: vLLM's length also counts drafts that it accepted past a reply's end."""
    if served.foreign_tokens:
        message = f"Meanwhile the server made {served.foreign_tokens:,} tokens for others, so its counters are mixed."
        return [Finding("server_busy", "warning", message, "Measure on an idle server.")]
    counted = served.counted
    if abs(counted.rounds - predicted.rounds) <= ROUNDS_MAY_DIFFER * predicted.rounds + 1:
        return []
    message = (
        f"The server took {counted.rounds:,} rounds (length {counted.length:.3f}) for tokens that this head "
        f"drafts in {predicted.rounds:,} (length {predicted.length:.3f})."
    )
    fix = "Check that it serves this very head, with the same overrides, and within the head's context."
    return [Finding("server_mismatch", "error", message, fix)]


def _tokens_per_second(server: Server, jobs: Sequence[Job], concurrency: int) -> float:
    salt = secrets.token_hex(8)  # So that neither server profits from prompts that it has seen.

    def work(server: Server, job: Job, held: ExitStack) -> Iterator[int]:
        yield len(complete(server, job, cache_salt=salt).sample.reply)

    started = time.perf_counter()
    try:
        return sum(run_all([server], jobs, work, concurrency)) / (time.perf_counter() - started)
    except Fault as fault:
        raise EagleTrainError(
            f"A timed request to {server.url} failed: {fault}", "Lower eval.concurrency."
        ) from None


def measure_speed(
    teacher: ServedTeacher, requests: Sequence[Request], levels: Sequence[int]
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """Output tokens a second on the same requests, with the head and, if there is one, on a plain server."""
    server = serving(teacher)[0]
    plain = next(
        (other for other, probed in teacher.fleet.items() if not probed.serves_a_head and not probed.states),
        None,
    )
    planned = (teacher.plan(server, request) for request in requests)
    jobs = list(
        islice(
            (job for job in planned if isinstance(job, Job)),
            max(FEWEST_TIMED, WAVES * max(levels, default=0)),
        )
    )
    rows: list[dict[str, Any]] = []
    for level in levels if jobs else ():
        log.info("Timing at concurrency %d.", level)
        timed = list(islice(cycle(jobs), max(FEWEST_TIMED, WAVES * level)))
        row = {"concurrency": level, "tokens_per_second": _tokens_per_second(server, timed, level)}
        if plain:
            row["plain_tokens_per_second"] = _tokens_per_second(plain, timed, level)
            row["speedup"] = row["tokens_per_second"] / row["plain_tokens_per_second"]
        rows.append(row)
    losing = ", ".join(str(row["concurrency"]) for row in rows if row.get("speedup", 1) < 1)
    message = f"With the head, the server is slower than without at concurrency {losing}."
    return rows, [
        Finding("slower_under_load", "warning", message, "Use a smaller k, or no head, at that load.")
    ] * bool(losing)
