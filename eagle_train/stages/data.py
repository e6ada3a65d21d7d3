"""Regenerate and capture: ask the teacher for whatever the run still lacks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, takewhile
from typing import Any

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.processes import release_memory
from eagle_train.progress import log, track
from eagle_train.records import Features, Sample, Skip
from eagle_train.run import status
from eagle_train.run.attempt import Run
from eagle_train.run.prompt_check import check_prompts, prompt_findings
from eagle_train.run.requests import Requests
from eagle_train.target.spec import target_of
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.interface import Needs, Teacher

PREFLIGHT_REQUESTS = 32


def make_data(run: Run, requests: Requests, *, states: bool) -> None:
    """Leaves `replies.jsonl` and, with `states`, `features/`. One teacher makes both, in one pass where it can."""
    unanswered, skips = status.unanswered(run), []
    if not requests.sources:
        if unasked := unanswered - set(run.skipped):
            cause = f"The run in --from has no reply yet to {len(unasked):,} requests"
            raise InputError(cause, "Finish it, or give its --traffic too.")
        unanswered = set()
    if unanswered or (states and status.uncaptured(run)):
        skips = _ask(run, requests, unanswered, states)
        release_memory()
        if unconstrained := data_summary(run)["unconstrained"]:
            log.warning(
                "%d replies were made without their request's tool_choice, response_format or the like. "
                "Those need a --server, with a tool parser for tool_choice.",
                unconstrained,
            )
    run.store.merge()
    _record_skips(run, skips, states)


def _ask(run: Run, requests: Requests, unanswered: set[str], states: bool) -> list[Skip]:
    if target_of(run.recipe) != run.target:
        cause = f"The config of {run.target.repository} has changed since this run began"
        raise InputError(cause, "Use a new --out.")
    needs: Needs = "replies" if not states else "both" if unanswered else "states"
    with open_teacher(run.recipe, run.tensors, run.spec.aux_layers, run.folder, needs) as teacher:
        if unanswered:
            teacher.check_context(islice(requests, 0, None, -(-len(run.index) // PREFLIGHT_REQUESTS)))
            _check_prompts(run, requests, teacher)
        run.state.capture, run.state.unchecked = teacher.mode, teacher.unchecked
        run.save()
        # Under a cap the held-out requests go first, so that their states are the ones kept.
        held_out = {request.key for request in run.index if request.split != "train" and run.streams}
        parts = filter(None, (unanswered & held_out, unanswered - held_out))
        answers = (answer for part in parts for answer in teacher.generate(requests.among(part)))
        skips = _keep(run, answers, "Regenerating", len(unanswered), Sample) if unanswered else []
        failed = {skip.key for skip in skips}
        if states and (keys := [key for key in status.uncaptured(run) if key not in failed]):
            samples = takewhile(lambda _: not run.store.full, map(run.journal.read, keys))
            skips += _keep(run, teacher.capture(samples), "Capturing", len(keys), Features)
    return skips


def _check_prompts(run: Run, requests: Requests, teacher: Teacher) -> None:
    """Before the first reply, which is when a wrong template costs least."""
    if not requests.sources[0].summary["requests_with"]["token_counts"]:
        return
    renderer = teacher.renderer or Tokenizer(run.target, run.recipe.target.trust_remote_code)
    run.state.prompt_check = check = check_prompts(requests.sources[0], renderer, run.recipe)
    if check and check["compared"]:
        log.info(
            "%.0f%% of %d sampled prompts agree with the log's tokens.",
            100 * check["share"],
            check["compared"],
        )
    for finding in prompt_findings(check):
        log.warning("[%s] %s %s", finding.code, finding.message, finding.fix)


def _keep(
    run: Run, results: Iterator[Sample | Features | Skip], label: str, count: int, awaited: type
) -> list[Skip]:
    # One odd conversation is one fault, and a request that was skipped before is no news.
    blame = {request.key: request.conversation for request in run.index if request.key not in run.skipped}
    skips, watched = [], watch_faults(results, awaited, blame.get)
    with track(label, len(run.index), "requests", len(run.index) - count) as advance, closing(watched):
        for result in watched:
            if isinstance(result, Sample):
                run.journal.add(result)
            elif isinstance(result, Features):
                run.store.add(result)
            else:
                skips.append(result)
            if isinstance(result, (awaited, Skip)):
                advance(1)
    return skips


def _record_skips(run: Run, skips: list[Skip], states: bool) -> None:
    """Only now: a stage that stopped on a fault leaves them all to be asked again."""
    reasons = Counter(skip.reason for skip in skips)
    if skips and not len(run.journal):
        cause = f"No request gave a reply: {reasons.most_common(1)[0][0]}"
        raise InputError(cause, "Check that the traffic is for this target.")
    if skips and run.training_began:
        cause = f"States that training needs are lost, and {skips[0].reason}"
        raise EagleTrainError(cause, "Run the same command again.")
    done = run.store if states else run.journal
    streamed = run.journal if run.streams and not run.training_began else ()
    run.skipped = {
        key: why
        for key, why in run.skipped.items()
        if key not in done and (why["permanent"] or key not in streamed)
    }
    run.skipped |= {skip.key: {"reason": skip.reason, "permanent": skip.permanent} for skip in skips}
    run.save()
    for reason, count in reasons.items():
        log.warning("Skipped %d requests: %s.", count, reason)


def data_summary(run: Run) -> dict[str, Any]:
    keys = [request.key for request in run.index]
    entries = [run.journal.entries[key] for key in keys if key in run.journal]
    return {
        "requests": dict(Counter(request.split for request in run.index)),
        "replies": len(entries),
        "prompt_tokens": sum(entry.prompt_tokens for entry in entries),
        "reply_tokens": sum(entry.reply_tokens for entry in entries),
        "replies_cut": sum(entry.cut for entry in entries),
        "unconstrained": sum(entry.unconstrained for entry in entries),
        "prompt_check": run.state.prompt_check,
        "skipped": dict(Counter(run.skipped[key]["reason"] for key in keys if key in run.skipped)),
        "capture": run.state.capture,
        "unchecked": run.state.unchecked or None,
        "captured": sum(key in run.store for key in keys),
        "streamed": sum(key not in run.store and bool(run.sizes(key)) for key in keys),
        "stored_bytes": run.store.size(),
    }
