"""`eval`: a head's acceptance on some traffic."""

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from eagle_train.assess.gate import weight_findings
from eagle_train.assess.report.appraisal import DEEPEST, Reply, appraise
from eagle_train.assess.report.scripts import script_of
from eagle_train.assess.report.speedup import draft_cost
from eagle_train.errors import InputError
from eagle_train.formats.folder import read_head
from eagle_train.formats.vllm_versions import Vllm
from eagle_train.pipeline import splits
from eagle_train.pipeline.engine import serving_vllm
from eagle_train.pipeline.evaluation import Evaluation, open_source
from eagle_train.pipeline.options import Location, Locations, Options, listed
from eagle_train.pipeline.reporting import judged, write_report
from eagle_train.pipeline.sampling import announce, mix, sampling_findings, temperature_of
from eagle_train.progress import log
from eagle_train.records import Request
from eagle_train.traffic import open_traffic

Labels = dict[str, tuple[str, str, str, float | None]]
"""Each request's conversation, source, script and temperature."""


def _page(report: Location) -> Path:
    page = Path(report).expanduser().resolve()
    if page.suffix != ".html" or page.is_dir() or not os.access(page.parent, os.W_OK):
        raise InputError(
            f"Cannot write the report to {page}", "Give --report an .html file in a folder that exists."
        )
    return page


def _with_report(
    page: Path, head: Location, evaluation: Evaluation, labels: Labels, result: dict[str, Any], vllm: Vllm
) -> dict[str, Any]:
    stored, tensors, recipe = evaluation.stored, evaluation.tensors, evaluation.recipe
    spec, target = stored.config.spec, tensors.spec
    replies = [Reply(s, evaluation.tokens[s.key].tolist(), *labels[s.key][:3]) for s in evaluation.scores]
    result = result | appraise(replies, result["k"], draft_cost(spec, target))
    result["findings"] = [*map(asdict, weight_findings(stored, tensors)), *result["findings"]]
    return write_report(page, judged(result, head, recipe, target, spec, vllm), replies, recipe, target)


def evaluate(
    head: Location,
    *,
    traffic: Locations = (),
    recipe: Location | None = None,
    from_run: Location | None = None,
    report: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score every request in `traffic`. With only `from_run`, score that run's test split.

    `report` names an HTML file to write, and adds its figures to the result.
    """
    page = None if report is None else _page(report)
    source, settings, tensors = open_source(recipe, options, from_run, traffic)
    if settings.server.urls and not listed(traffic):
        raise InputError("A run keeps no text to send to --server", "Pass --traffic too.")

    with Evaluation(settings, tensors, read_head(head, tensors), depth=DEEPEST if page else 0) as evaluation:
        requests: Iterable[Request] = ()
        if source and not listed(traffic):
            keys = splits.keys(source, "test")
            labels = {
                row.key: (row.conversation, row.source, row.script, row.temperature) for row in source.rows
            }
        else:
            as_sent = bool(source and source.ignores_served_sampling)
            found = evaluation.enter_context(
                open_traffic(listed(traffic), settings.traffic, hold_out=False, as_sent=as_sent)
            )
            labels = {
                r.key: (r.conversation, r.source, script_of(r), temperature_of(r, settings, tensors.spec))
                for r in found.requests()
            }
            keys, requests = list(labels), found.requests()
        announce(labels[key][3] for key in keys)
        if teacher := evaluation.serving_teacher():
            result = evaluation.against_server(teacher, [replace(r, logged_reply=None) for r in requests])
        else:
            features = evaluation.features(evaluation.material(keys, requests, source), len(keys))
            result = evaluation.measure(features, settings.eval.k)
        result["sampling"] = mix(labels[key][3] for key in evaluation.tokens or keys)
        if page and evaluation.scores:
            return _with_report(page, head, evaluation, labels, result, serving_vllm(settings, source))
        if page:
            log.warning("Without states nothing was scored, so no report is written.")
        result["findings"] += map(asdict, sampling_findings(settings, tensors.spec))
        return result
