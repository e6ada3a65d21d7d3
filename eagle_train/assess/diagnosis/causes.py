"""Rank the causes of low acceptance. Wiring comes first: no training makes up for it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eagle_train.assess.diagnosis.repairs import Experiment, repair
from eagle_train.assess.diagnosis.trial import Bench, Trial, Wiring
from eagle_train.assess.diagnosis.vocabulary import ceiling, relearned_map
from eagle_train.assess.figures import LOW_FIRST_DRAFT
from eagle_train.formats.engines import MOVE_ROPE
from eagle_train.records import Features, Finding
from eagle_train.target.spec import TargetSpec
from eagle_train.training.scoring import total

DEAD = 0.12
"""A head that gets fewer first drafts right does no better than a guess from the last token."""
BEHIND_REFERENCE = 0.75
GOOD_RATE = 0.7
"""What a good head gets of each draft. A vocabulary whose ceiling is lower is the first thing to mend."""
POOR_COVERAGE = 0.95
THINKING_GAIN = 0.15


@dataclass(frozen=True)
class Evidence:
    bench: Bench
    target: TargetSpec
    traffic: Sequence[Features]
    reference: Sequence[Features]
    other_thinking: Sequence[Features]
    """Replies to some of the traffic, with the thinking switch turned the other way."""
    trained_context: int | None
    doubts: Sequence[Finding]
    """Signs that the head was trained for another target."""
    distill: str
    """The start of a `distill` command for this target and traffic."""
    retrain: str
    """The same, continuing this head."""


def _setting(kind: str, wiring: Wiring) -> Any:
    return {"aux_layers": list(wiring.aux_layers), "rope": wiring.rope.parameters(), "shift": wiring.shift}[
        kind
    ]


def _repair_finding(done: Experiment, evidence: Evidence) -> Finding:
    value = _setting(done.kind, done.after.wiring)
    gain = f"the acceptance length rises from {done.before.length:.2f} to {done.after.length:.2f}."
    if done.kind == "shift":
        message = (
            f"With the states shifted by {value:+d} against the tokens, {gain} Its trainer misaligned them."
        )
        return Finding(
            "token_shift",
            "error",
            message,
            f"No engine can serve that. Retrain: {evidence.retrain}",
        )
    setting = json.dumps(value, separators=(",", ":"))
    fix = f"Write the head again with that: {evidence.retrain} --epochs 0 --set 'head.{done.kind}={setting}'"
    if done.kind == "rope":
        return Finding("rope_mismatch", "error", f"With the rope {value}, {gain}", fix)
    return Finding("aux_layers", "error", f"On the layers {value}, {gain}", fix)


def _traffic_findings(evidence: Evidence, now: Trial, reference: Trial | None) -> Iterator[Finding]:
    """For a head that is wired rightly, and still does poorly here."""
    k, retrain = now.k, evidence.retrain
    covered, most = ceiling(evidence.bench.head.draft_ids, evidence.traffic, k)
    message = (
        f"The draft vocabulary has {covered:.0%} of the replies' tokens, which caps the length at {most:.2f}."
    )
    vocabulary = [Finding("vocab_coverage", "warning", message, f"Grow it, and train: {retrain}")] * (
        covered < POOR_COVERAGE
    )
    binding = most < sum(GOOD_RATE**step for step in range(k + 1))
    yield from vocabulary * binding

    lengths = sorted(scored.prompt_tokens for scored in now.scores)
    limit = evidence.trained_context or max(2048, lengths[len(lengths) // 2])
    short, long = (
        Trial(now.wiring, [s for s in now.scores if (s.prompt_tokens > limit) == side], k)
        for side in (False, True)
    )
    decays = short.scores and long.scores and long.first < BEHIND_REFERENCE * short.first
    if decays or (evidence.trained_context and len(long.scores) > len(short.scores)):
        beside = (
            f", against {short.first:.0%} on shorter ones"
            if short.scores
            else ", and the head saw none so long"
        )
        message = f"On prompts of over {limit:,} tokens, {long.first:.0%} of first drafts are right{beside}."
        yield Finding(
            "long_context",
            "warning",
            message,
            f"Train on these long requests: {retrain} --set head.rope=target",
        )
    if not decays or short.first < LOW_FIRST_DRAFT:
        beside = f", and {reference.first:.0%} on the reference prompts" if reference else ""
        message = (
            f"The head has not learned this traffic: {now.first:.0%} of first drafts are right on it{beside}."
        )
        yield Finding("domain_shift", "warning", message, f"Train on it: {retrain}")
    yield from vocabulary * (not binding)


def _poor_findings(
    evidence: Evidence, given: Trial, now: Trial, reference: Trial | None
) -> Iterator[Finding]:
    trials = [(given, evidence.traffic), *([(reference, evidence.reference)] if reference else [])]
    for trial, samples in trials:
        if learned := relearned_map(trial, samples):
            message = (
                f"{trial.first:.0%} of first drafts are right, and {learned:.0%} under a map learned from a few replies. "
                "So d2t does not name the tokens that the output rows were trained for."
            )
            yield Finding(
                "vocab_map",
                "error",
                message,
                f"Export it again with its own map, or train a new head: {evidence.distill}",
            )
            return
    if reference and max(now.first, reference.first) < DEAD:
        message = (
            f"{now.first:.0%} of first drafts are right here, and {reference.first:.0%} on the reference prompts, "
            "however the head is wired. It was trained for another target, or not at all."
        )
        yield Finding("wrong_target", "error", message, f"Train a head for this target: {evidence.distill}")
        return
    yield from evidence.doubts
    if evidence.other_thinking and (other := evidence.bench.run(evidence.other_thinking, now.wiring)).beats(
        now, THINKING_GAIN
    ):
        message = f"With the thinking switch turned the other way, the length is {other.length:.2f}, not {now.length:.2f}."
        fix = f"The head learned the other mode. Train on this one: {evidence.retrain}"
        yield Finding("template_mismatch", "warning", message, fix)
    yield from _traffic_findings(evidence, now, reference)


def _rope_findings(evidence: Evidence, now: Trial, tried: Sequence[Experiment]) -> Iterator[Finding]:
    """A rope of the head's own is no fault if the head was trained with it."""
    theirs, ours = evidence.target.rope, now.wiring.rope
    for each in tried if theirs and not ours.turns_like(theirs) else ():
        if each.kind == "rope" and theirs and each.after.wiring.rope.turns_like(theirs):
            message = (
                f"The head's rope is {ours.parameters()}, and the target's is {theirs.parameters()}. On these requests the "
                f"length is {each.before.length:.2f} with its own and {each.after.length:.2f} with the target's."
            )
            yield Finding(
                "rope_mismatch", "info" if each.before.beats(each.after) else "warning", message, MOVE_ROPE
            )
            return


def find_causes(evidence: Evidence) -> tuple[dict[str, Any], list[Finding]]:
    bench = evidence.bench
    given = bench.run(evidence.traffic, bench.as_given)
    tried, helped, now = repair(bench, evidence.traffic, given, evidence.target)
    reference = bench.run(evidence.reference, now.wiring) if evidence.reference else None
    poor = now.first < max(LOW_FIRST_DRAFT, BEHIND_REFERENCE * reference.first if reference else 0)
    lasting = list(_poor_findings(evidence, given, now, reference)) if poor else []
    if any(finding.severity == "error" for finding in lasting) or now.first < DEAD:
        helped = []  # A broken head gains a little from any change that suits its errors.
    findings = [_repair_finding(each, evidence) for each in helped] + lasting
    if all(each.kind != "rope" for each in helped):
        findings += _rope_findings(evidence, given, tried)
    covered, most = ceiling(bench.head.draft_ids, evidence.traffic, bench.k)
    return total(given.scores, bench.k).figures() | {
        "reference_acceptance_length": reference and reference.length,
        "vocab_coverage": covered,
        "vocab_ceiling": most,
        "layers_tried": list(bench.layers),
        "experiments": [
            {e.kind: _setting(e.kind, e.after.wiring), "before": e.before.length, "after": e.after.length}
            for e in tried
        ],
    }, findings
