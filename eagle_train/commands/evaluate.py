"""`eval`: a head's acceptance on some traffic."""

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from eagle_train.assess.figures import acceptance_findings
from eagle_train.assess.replies import Replies
from eagle_train.assess.report.appraisal import ScoredReply, appraise
from eagle_train.assess.report.judgement import judged, write_report
from eagle_train.assess.scorer import Scorer
from eagle_train.assess.serving import against_server
from eagle_train.drafts.folder import read_head, weight_findings
from eagle_train.errors import InputError
from eagle_train.progress import log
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

    with Replies(settings, scorer, source) as replies:
        requests: Iterable[Request] = ()
        if source and not listed(traffic):
            index, keys = {each.key: each for each in source.index}, splits.keys(source, "test")
        else:
            as_sent = bool(source and source.ignores_served_sampling)
            found = replies.enter_context(
                open_traffic(listed(traffic), settings.traffic, hold_out=False, as_sent=as_sent)
            )
            index = {each.key: IndexedRequest.of(each, settings, target) for each in found.requests()}
            keys, requests = list(index), found.requests()
        announce(index[key].temperature for key in keys)
        if settings.server.urls and (speculation := replies.teacher.speculation):
            requests = [replace(request, logged_reply=None) for request in requests]
            result, scores, findings = against_server(speculation, replies, requests)
        else:
            scores = scorer.score(replies.read(keys, requests), settings.eval.k)
            result, findings = replies.figures(scores, settings.eval.k), []

    result["sampling"] = mix(index[key].temperature for key in replies.tokens or keys)
    if scores:
        findings = acceptance_findings(scores, result["k"], stored.config.trained_context) + findings
    if not (page and scores):
        if page:
            log.warning("Without states nothing was scored, so no report is written.")
        return result | {"findings": list(map(asdict, findings + sampling_findings(settings, target)))}
    scored = [ScoredReply(each, replies.tokens[each.key].tolist(), index[each.key]) for each in scores]
    result["findings"] = list(map(asdict, weight_findings(stored, tensors) + findings))
    result |= appraise(scored, result["k"], spec, target)
    result = judged(result, head, settings, target, spec, serving_vllm(settings, source))
    return write_report(page, result, scored, settings, target)
