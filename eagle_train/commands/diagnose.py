"""`diagnose`: why acceptance is low, and whether it has drifted."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Unpack

from eagle_train.assess.diagnosis.drift import current_report, judge_drift, latest
from eagle_train.assess.diagnosis.investigate import investigate
from eagle_train.assess.diagnosis.metrics import SECONDS_TO_WATCH, Course, read_courses
from eagle_train.assess.diagnosis.signatures import LASTING_ROUNDS, judge
from eagle_train.errors import InputError
from eagle_train.progress import waiting
from eagle_train.recipe.moments import DAY
from eagle_train.recipe.options import Location, Locations, Options, listed
from eagle_train.records import Finding
from eagle_train.run.folder import StoredRun

SECONDS_FOR_DRIFT = 30.0


def _of_servers(
    sources: Sequence[str], run: StoredRun | None, seconds: float | None
) -> tuple[dict[str, Any], list[Finding]]:
    report = run and current_report(run.folder)
    courses = read_courses(sources, seconds or (SECONDS_FOR_DRIFT if run else SECONDS_TO_WATCH))
    readable = {name: course for name, course in courses.items() if isinstance(course, Course)}
    failed = [each for each in courses.values() if isinstance(each, InputError)]
    if not readable:
        raise failed[0]
    rows, findings = [], [Finding("not_run", "warning", f"{error.cause}.", error.fix) for error in failed]
    for name, course in readable.items():
        figures, found = judge(course.intervals)
        findings += (
            [replace(each, message=f"{name}: {each.message}") for each in found]
            if len(courses) > 1
            else found
        )
        rows.append({"source": name, "metrics": figures})
        if run and report:
            live = course.watched if course.is_live else latest(course.intervals)
            # Once heads have been swapped, the count since a server's start is of several.
            if course.is_live and not run.refreshed and not (live and live.rounds >= LASTING_ROUNDS):
                live = latest(course.intervals[:1])
            row, found = judge_drift(name, live, report, run.folder)
            rows[-1], findings = rows[-1] | row, found + findings
    result = {
        "metrics": judge([each for course in readable.values() for each in course.intervals])[0],
        "sources": rows,
    }
    judged = [row["drift"] for row in rows if row.get("drift") is not None]
    return result | ({"drift": any(judged) if judged else None} if run else {}), findings


@waiting("`diagnose` to finish")
def diagnose(
    head: Location | None = None,
    *,
    traffic: Locations = (),
    metrics: Locations | None = None,
    interval: float | None = None,
    recipe: Location | None = None,
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """`findings` has the causes, likeliest first. `metrics` are servers' logs or URLs, and need no head.

    Servers are watched for `interval` seconds. With `from_run`, they are held to what that run promised.
    """
    if head is None and (not listed(metrics) or listed(traffic)):
        raise InputError(
            "There is nothing to diagnose", "Give a HEAD with --target and --traffic, or --metrics."
        )
    if interval is not None and not 0 < interval <= DAY:
        raise InputError(f"--interval cannot be {interval}", "Give seconds, up to a day's.")
    result: dict[str, Any] = {}
    findings: list[Finding] = []
    if listed(metrics):
        # Beside a HEAD, the run only lends its replies.
        run = StoredRun.existing(from_run) if from_run is not None and head is None else None
        result, findings = _of_servers(listed(metrics), run, interval)
    if head is not None:
        measured, causes = investigate(head, listed(traffic), recipe, from_run, options)
        result, findings = measured | result, causes + findings
    return result | {
        "healthy": all(finding.severity == "info" for finding in findings),
        "findings": [asdict(finding) for finding in findings],
    }
