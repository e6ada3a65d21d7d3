"""`eval`: a head's acceptance on some traffic."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from eagle_train.assess.figures import acceptance_findings
from eagle_train.assess.replies import Replies
from eagle_train.assess.report.appraisal import appraise
from eagle_train.assess.report.judgement import judged, write_report
from eagle_train.assess.report.notes import Notes
from eagle_train.assess.scorer import Scorer, unwatched
from eagle_train.assess.serving import against_server
from eagle_train.drafts.folder import read_head, weight_findings
from eagle_train.errors import InputError
from eagle_train.progress import log, waiting
from eagle_train.recipe.options import Location, Locations, Options, listed
from eagle_train.records import Request
from eagle_train.run import splits
from eagle_train.run.attempt import settings_to_score
from eagle_train.run.index import IndexedRequest
from eagle_train.run.sampling import announce, mix, sampling_findings
from eagle_train.run.settings import serving_vllm
from eagle_train.traffic import open_traffic


def _page(report: Location) -> Path:
    page = Path(report).expanduser().resolve()
    if page.suffix != ".html" or page.is_dir() or not os.access(page.parent, os.W_OK):
        raise InputError(
            f"Cannot write the report to {page}", "Give --report an .html file in a folder that exists."
        )
    return page


@waiting("`eval` to finish")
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
    source, settings, tensors = settings_to_score(recipe, options, from_run, traffic)
    if settings.server.urls and not listed(traffic):
        raise InputError("A run keeps no text to send to --server", "Pass --traffic too.")
    stored, target = read_head(head, tensors), tensors.spec
    scorer, spec = Scorer(stored, tensors, settings.compute, every_k=bool(page)), stored.config.spec
    notes = Notes()
    watch = notes.watch if page else unwatched

    with Replies(settings, scorer, source) as replies:
        requests: Callable[[], Iterable[Request]] = tuple
        if source and not listed(traffic):
            keys = splits.keys(source, "test")
            index = {key: source.index.find(key) for key in keys}
        else:
            as_sent = bool(source and source.ignores_served_sampling)
            found = replies.enter_context(
                open_traffic(listed(traffic), settings.traffic, hold_out=False, as_sent=as_sent)
            )
            index = {each.key: IndexedRequest.of(each, settings, target) for each in found.requests()}
            keys, requests = list(index), found.requests
        announce(index[key].temperature for key in keys)
        if settings.server.urls and (speculation := replies.teacher.speculation):
            result, scores, findings = against_server(
                speculation,
                replies,
                lambda: (replace(each, logged_reply=None) for each in requests()),
                len(keys),
                watch,
            )
        else:
            scores = scorer.score(watch(replies.read(keys, requests()), settings.eval.k), settings.eval.k)
            result, findings = replies.figures(scores, settings.eval.k), []

    result["sampling"] = mix(index[key].temperature for key in replies.keys or keys)
    if scores:
        findings = acceptance_findings(scores, result["k"], stored.config.trained_context) + findings
    if not (page and scores):
        if page:
            log.warning("Without states nothing was scored, so no report is written.")
        return result | {"findings": list(map(asdict, findings + sampling_findings(settings, target)))}
    scored = notes.replies(scores, index.__getitem__)
    result["findings"] = list(map(asdict, weight_findings(stored, tensors) + findings))
    result |= appraise(scored, result["k"], spec, target)
    result = judged(result, head, settings, target, spec, serving_vllm(settings, source))
    return write_report(page, result, scored, settings, target)
