"""Gather the replies, states and templates on which `diagnose` experiments."""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.resources import files
from typing import Any

from eagle_train.assess.diagnosis import templates
from eagle_train.assess.diagnosis.causes import find_causes
from eagle_train.assess.diagnosis.evidence import Evidence
from eagle_train.assess.diagnosis.repairs import layers_to_try
from eagle_train.assess.diagnosis.trial import Bench
from eagle_train.assess.replies import Replies
from eagle_train.assess.scorer import Scorer
from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.folder import read_head, weight_findings
from eagle_train.drafts.kinds import SHIPPED
from eagle_train.engines.findings import config_findings
from eagle_train.errors import HeadError, InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location, Options, listed
from eagle_train.records import Features, Finding, Request, Sampling
from eagle_train.run import splits
from eagle_train.run.attempt import settings_to_score
from eagle_train.run.settings import serving_vllm
from eagle_train.target.spec import TargetSpec, read_target
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.jobs import Renderer
from eagle_train.teacher.served.http import Server
from eagle_train.teacher.served.probe import probe
from eagle_train.traffic import open_traffic

REQUESTS, REPLY_TOKENS, OTHER_THINKING = 32, 64, 12
MOST_BYTES = 8 << 30
"""Of states held at once. Past it, fewer requests are used."""


def reference_prompts() -> list[str]:
    return files("eagle_train.assess.diagnosis").joinpath("reference_prompts.txt").read_text().splitlines()


def _reference_requests() -> list[Request]:
    """Model-written prompts on everyday subjects, on which any working head gets some drafts right."""
    lines = reference_prompts()
    sampling = Sampling(temperature=0.0, max_tokens=REPLY_TOKENS // 2)
    return [
        Request(f"reference-{index}", "", [{"role": "user", "content": line}], sampling=sampling)
        for index, line in enumerate(lines)
    ]


def _layers(recipe: Recipe, target: TargetSpec, spec: HeadSpec) -> tuple[int, ...]:
    """Running extraction servers have only the layers with which they were started."""
    if spec.kind in SHIPPED:  # The engine chooses its state, so there is none to get wrong.
        return spec.aux_layers
    offers = []
    for url in recipe.server.urls if recipe.server.capture != "transformers" else ():
        with closing(Server(url, recipe.server)) as server:
            if states := probe(server, target).states:
                offers.append(set(states.layers or ()) - {target.num_hidden_layers})
    return (
        tuple(sorted({*spec.aux_layers, *set.intersection(*offers)}))
        if offers
        else layers_to_try(spec, target)
    )


def _held(features: Iterable[Features]) -> list[Features]:
    held, size = [], 0
    for sample in features:
        room = size < MOST_BYTES or sample.key.startswith("reference-")
        if room and sample.reply_length > 1:
            pieces = tuple(piece.bfloat16() for piece in sample.aux_rows(0, len(sample.tokens)))
            held.append(replace(sample, aux=pieces))
            size += sum(piece.nbytes for piece in pieces)
    return sorted(held, key=lambda sample: sample.key)


def _template_findings(
    served: Renderer | None,
    local: Renderer | None,
    head: Location,
    target: TargetSpec,
    requests: Sequence[Request],
) -> Iterator[Finding]:
    if served and local:
        fix = "Check the server's --chat-template and its default template switches."
        yield from templates.compare(served, local, requests, "The server and the target's own template", fix)
    with suppress(InputError):
        named = read_head_config(head, None).target
        if local and named and named != target.repository.name:
            names = f"The templates of this target and of {named}, for which the head was made,"
            yield from templates.compare(
                local, Tokenizer(read_target(named), False), requests, names, "Use the latter."
            )
    if used := served or local:
        yield from templates.check_turns(used, requests)


def _requests(stack: ExitStack, recipe: Recipe, traffic: list[str], as_sent: bool) -> list[Request]:
    """The limit counts conversations, and one turn of each is enough."""
    found = stack.enter_context(open_traffic(traffic, recipe.traffic, hold_out=False, as_sent=as_sent))
    switches = recipe.generate.chat_template_kwargs
    last = {request.conversation: request for request in found.requests()}
    return [replace(r, template_kwargs=switches | r.template_kwargs) for r in last.values()]


def _distill_command(
    recipe: Location | None, settings: Recipe, traffic: list[str], from_run: Location | None, options: Options
) -> list[str]:
    command = ["eagle-train", "distill", *listed(recipe), "--target", settings.target.model or ""]
    command += [word for path in traffic for word in ("--traffic", path)] or ["--from", str(from_run)]
    command += [word for url in settings.server.urls for word in ("--server", url)]
    if overrides := options.get("hf_overrides"):
        command += ["--hf-overrides", json.dumps(overrides)]
    command += ["--trust-remote-code"] * bool(options.get("trust_remote_code"))
    # The server's settings can hold keys.
    given = {
        key: value for key, value in (options.get("settings") or {}).items() if not key.startswith("server.")
    }
    return [
        *command,
        *(f"--set={key}={json.dumps(value, default=str)}" for key, value in given.items()),
        "--out",
        "NEW",
    ]


def investigate(
    head: Location, traffic: list[str], recipe: Location | None, from_run: Location | None, options: Options
) -> tuple[dict[str, Any], list[Finding]]:
    if not traffic and from_run is None:
        raise InputError("No traffic was given", "Pass --traffic PATH, or --from RUN.")
    source, settings, tensors = settings_to_score(recipe, options, from_run, traffic)
    # A recipe's own limits are meant for training.
    settings = settings.changed(
        traffic={"limit": options.get("limit") or REQUESTS},
        generate={"max_tokens": options.get("max_tokens") or min(settings.generate.max_tokens, REPLY_TOKENS)},
    )
    target = tensors.spec
    try:
        stored = read_head(head, tensors, vllm=serving_vllm(settings, source))
    except HeadError as error:
        return {}, [Finding(error.code, "error", f"{error.cause}.", error.fix)]
    spec = stored.config.spec
    static = [f for f in config_findings(head, spec, target) if f.code in ("aux_layers", "context_too_short")]

    scorer = Scorer(stored, tensors, settings.compute)
    with Replies(settings, tensors, [scorer], source) as replies:
        replies.layers = _layers(settings, target, spec)
        as_sent = bool(source and source.ignores_served_sampling)
        requests = _requests(replies, settings, traffic, as_sent) if traffic else []
        keys = [r.key for r in requests] or (
            splits.keys(source, "test")[: settings.traffic.limit] if source else []
        )
        rendering, others = [], []
        if _has_a_teacher(replies, keys):
            served, local = replies.teacher.renderer, None
            with suppress(InputError):
                local = Tokenizer(target, settings.target.trust_remote_code)
            reference = _reference_requests()
            rendering = list(_template_findings(served, local, head, target, requests or reference))
            used = served or local
            flipped = templates.with_other_thinking(used, requests[:OTHER_THINKING]) if used else []
            others = reference + [replace(request, key=f"other-{request.key}") for request in flipped]
        everything = [*keys, *(request.key for request in others)]
        held = _held(replies.read(everything, requests + others))
        replies.require(own := [sample for sample in held if sample.key in keys])
        command = _distill_command(recipe, settings, traffic, from_run, options)
        same_kind = [f"--set=head.kind={spec.kind}"] * (spec.kind != settings.head.kind)
        log.info("Trying the head with other layers and settings.")
        result, causes = find_causes(
            Evidence(
                Bench(scorer, replies.layers, settings.eval.k),
                target,
                traffic=own,
                reference=[sample for sample in held if sample.key.startswith("reference-")],
                other_thinking=[replace(s, key=s.key[6:]) for s in held if s.key.startswith("other-")],
                trained_context=stored.config.trained_context,
                doubts=[
                    replace(finding, code="wrong_target") for finding in weight_findings(stored, tensors)
                ],
                distill=shlex.join(command + same_kind),
                retrain=shlex.join([*command, "--init", str(head)]),
            )
        )
    errors = [finding for finding in static if finding.severity == "error"]
    return result, errors + rendering + causes + [finding for finding in static if finding not in errors]


def _has_a_teacher(replies: Replies, keys: Sequence[str]) -> bool:
    """Without one, a run's stored states still allow all but the trial of other layers and of other prompts."""
    source, own = replies.source, replies.scorers[0].head.spec.aux_layers
    try:
        if replies.teacher and replies.no_states:
            raise replies.no_states
        return True
    except InputError as error:
        if not (source and source.has_layers(own) and all(key in source.store for key in keys)):
            raise
        log.warning("Only the run's stored states are used. %s.", error.cause)
        replies.layers = own
        return False
