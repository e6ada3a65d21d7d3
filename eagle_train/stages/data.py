"""Regenerate and capture: ask the teacher for whatever the run still lacks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import Any

from eagle_train.errors import EagleTrainError, InputError, LacksLayers
from eagle_train.processes import release_memory
from eagle_train.progress import log, track, waiting
from eagle_train.records import Features, Sample, Skip
from eagle_train.run import copying, status
from eagle_train.run.attempt import Run
from eagle_train.run.prompt_check import check_prompts, prompt_findings
from eagle_train.run.requests import Requests
from eagle_train.stages import incumbent
from eagle_train.store.keys import Mask, as_keys, as_text, positions
from eagle_train.store.layers import with_layers
from eagle_train.store.table import CUT, UNCONSTRAINED
from eagle_train.target.spec import target_of
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.interface import Needs, Teacher
from eagle_train.teacher.served.managed import managed_server

PREFLIGHT_REQUESTS = 32


@waiting("the replies and states to be stored")
def make_data(run: Run, requests: Requests, *, states: bool) -> None:
    """Leaves `replies/` and, with `states`, `features/`. One teacher makes both, in one pass where it can."""
    run.mend_tokens()
    for key in as_text(run.index.keys[run.holdings.captured & ~run.holdings.answered]):
        run.journal.add(run.store.sample(key))
    run.store.mend(run.index.keys[status.capturable(run)])
    unanswered, skips = status.unanswered(run) & (run.index.is_branch == requests.are_branches), []
    if not requests.has_prompts:
        if unasked := int((unanswered & ~run.skipping()).sum()):
            cause = f"The run in --from has no reply yet to {unasked:,} requests"
            raise InputError(cause, "Finish it, or give its --traffic too.")
        unanswered[:] = False
    if unanswered.any() or (states and len(run.store.lost()) + len(status.uncaptured(run))):
        skips = _ask(run, requests, unanswered, states)
        release_memory()
        if not requests.are_branches and (unconstrained := data_summary(run)["unconstrained"]):
            log.warning(
                "%d replies were made without their request's tool_choice, response_format or the like. "
                "Those need a --server, with a tool parser for tool_choice.",
                unconstrained,
            )
    run.journal.tree.sync()
    run.store.sync()
    if len(run.incumbent_store):
        run.incumbent_store.sync()
    _record_skips(run, skips, states)


@contextmanager
def one_server(run: Run, layers: tuple[int, ...]) -> Iterator[None]:
    """Where the recipe launches vLLM, all the work within shares one start."""
    recipe = run.recipe
    with ExitStack() as stack:
        if recipe.server.launch and not recipe.server.urls:
            url = stack.enter_context(managed_server(recipe, run.target, layers, run.folder))
            run.recipe = recipe.changed(server={"urls": [url]})
            stack.callback(setattr, run, "recipe", recipe)
        yield


def _open_teacher(run: Run, needs: Needs, stack: ExitStack) -> tuple[Teacher, tuple[int, ...]]:
    """And its layers, which are the incumbent's too where it has them."""
    own = run.spec.aux_layers
    layers = own if run.streams else run.all_layers
    try:
        return stack.enter_context(open_teacher(run.recipe, run.tensors, layers, run.folder, needs)), layers
    except LacksLayers as error:
        if layers == own:
            raise
        teacher = stack.enter_context(open_teacher(run.recipe, run.tensors, own, run.folder, needs))
        log.warning('The incumbent cannot be scored, so the verdict will be "do not ship". %s', error)
        return teacher, own


def _ask(run: Run, requests: Requests, unanswered: Mask, states: bool) -> list[Skip]:
    if target_of(run.recipe) != run.target:
        cause = f"The config of {run.target.repository} has changed since this run began"
        raise InputError(cause, "Use a new --out.")
    count = int(unanswered.sum())
    needs: Needs = "replies" if not states else "both" if count else "states"
    with ExitStack() as stack:
        teacher, layers = _open_teacher(run, needs, stack)
        if count and not requests.are_branches:
            teacher.check_context(islice(requests, 0, None, -(-requests.count // PREFLIGHT_REQUESTS) or 1))
            _check_prompts(run, requests, teacher)
        run.state.capture, run.state.unchecked = teacher.mode, teacher.unchecked
        run.save()
        # Under a cap the held-out requests go first, so that their states are the ones kept.
        held_out = run.index.column(lambda kind: kind.split != "train" and run.streams)
        parts = (part for part in (unanswered & held_out, unanswered & ~held_out) if part.any())
        answers = (answer for part in parts for answer in teacher.generate(requests.among(run.index, part)))
        own = len(run.index.own)
        label, total = ("Branching", len(run.index) - own) if requests.are_branches else ("Regenerating", own)
        skips = _keep(run, answers, layers, label, count, total, Sample) if count else []
        if states:
            lost, keys = run.store.lost(), copying.in_reading_order(run, status.uncaptured(run))
            keys = keys[positions(keys, as_keys(skip.key for skip in skips)) < 0]
            if count := len(lost) + len(keys):
                asked = chain(as_text(lost), takewhile(lambda _: not run.store.full, as_text(keys)))
                skips += _keep(
                    run,
                    teacher.capture(map(run.journal.read, asked)),
                    layers,
                    "Capturing",
                    count,
                    max(count, own),
                    Features,
                )
    return skips


def _check_prompts(run: Run, requests: Requests, teacher: Teacher) -> None:
    """Before the first reply, which is when a wrong template costs least."""
    if not (requests.sources and requests.sources[0].summary["requests_with"]["token_counts"]):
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
    run: Run,
    results: Iterator[Sample | Features | Skip],
    layers: tuple[int, ...],
    label: str,
    count: int,
    total: int,
    awaited: type,
) -> list[Skip]:
    def blame(key: str) -> str | None:
        """One odd conversation is one fault, but a branch's has had its reply. One that was skipped before is no news."""
        if key in run.skipped:
            return None
        return key if (request := run.index.find(key)).branch else request.conversation

    skips, watched = [], watch_faults(results, awaited, blame)
    with track(label, total, "requests", total - count) as advance, closing(watched):
        for result in watched:
            if isinstance(result, Sample):
                run.journal.add(result)
            elif isinstance(result, Features):
                features = replace(result, layers=layers)
                run.store.add(with_layers(run.spec.aux_layers, features))
                if layers != run.spec.aux_layers:
                    incumbent.keep_states(run, features)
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
    held, own = run.holdings, ~run.index.is_branch
    answered, skipped = held.answered & own, as_text(run.index.keys[run.skipping() & own])
    return {
        "requests": run.index.count(lambda kind: kind.split, own),
        "replies": int(answered.sum()),
        "prompt_tokens": int(held.prompt_tokens[answered].sum()),
        "reply_tokens": int(held.reply_tokens[answered].sum()),
        "branches": int((held.answered & ~own).sum()),
        "branch_tokens": int(held.reply_tokens[held.answered & ~own].sum()),
        "copying_tasks": int((held.answered & run.index.is_task).sum()),
        "replies_cut": int((held.flags[own] & CUT > 0).sum()),
        "unconstrained": int((held.flags & UNCONSTRAINED > 0).sum()),
        "prompt_check": run.state.prompt_check,
        "skipped": dict(Counter(run.skipped[key]["reason"] for key in skipped)),
        "capture": run.state.capture,
        "unchecked": run.state.unchecked or None,
        "captured": int(held.captured[own].sum()),
        "streamed": int((run.usable() & ~held.captured).sum()),
        "stored_bytes": run.store.size(),
    }
