"""`diagnose`: why acceptance is low."""

from dataclasses import asdict
from typing import Any, Unpack

from eagle_train.assess.diagnosis.investigate import investigate
from eagle_train.assess.diagnosis.metrics import read_intervals
from eagle_train.assess.diagnosis.signatures import judge
from eagle_train.errors import InputError
from eagle_train.progress import waiting
from eagle_train.recipe.options import Location, Locations, Options, listed
from eagle_train.records import Finding


@waiting("`diagnose` to finish")
def diagnose(
    head: Location | None = None,
    *,
    traffic: Locations = (),
    metrics: Location | None = None,
    recipe: Location | None = None,
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """`findings` has the causes, likeliest first. `metrics` is a server's log or URL, and needs no head."""
    if head is None and (metrics is None or listed(traffic)):
        raise InputError(
            "There is nothing to diagnose", "Give a HEAD with --target and --traffic, or --metrics."
        )
    result: dict[str, Any] = {}
    findings: list[Finding] = []
    if metrics is not None:
        result["metrics"], findings = judge(read_intervals(str(metrics)))
    if head is not None:
        measured, causes = investigate(head, listed(traffic), recipe, from_run, options)
        result, findings = measured | result, causes + findings
    return result | {
        "healthy": all(finding.severity == "info" for finding in findings),
        "findings": [asdict(finding) for finding in findings],
    }
