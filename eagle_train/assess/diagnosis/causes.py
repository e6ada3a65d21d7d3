"""Rank the causes of low acceptance. Wiring comes first: no training makes up for it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from eagle_train.assess.diagnosis.evidence import Evidence
from eagle_train.assess.diagnosis.mismatch import mismatches
from eagle_train.assess.diagnosis.repairs import SMALLEST_GAIN, Experiment, repair
from eagle_train.assess.diagnosis.trial import Trial
from eagle_train.assess.diagnosis.vocabulary import ceiling, relearned_map
from eagle_train.engines.findings import MOVE_ROPE
from eagle_train.records import Finding
from eagle_train.training.scoring import total

DEAD = 0.12
"""A head that gets fewer first drafts right does no better than a guess from the last token."""


def _repair_finding(done: Experiment, evidence: Evidence) -> Finding:
    value = done.value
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
    if done.kind not in ("rope", "aux_layers"):
        fix = f"Set {done.kind} to {setting} in the head's config.json, in the flat layout that `export` writes."
        return Finding("config_key", "error", f"With {setting} as its {done.kind}, {gain}", fix)
    fix = f"Write the head again with that: {evidence.retrain} --epochs 0 --set 'head.{done.kind}={setting}'"
    if done.kind == "rope":
        return Finding("rope_mismatch", "error", f"With the rope {value}, {gain}", fix)
    return Finding("aux_layers", "error", f"On the layers {value}, {gain}", fix)


def _beyond_rewiring(evidence: Evidence, now: Trial, reference: Trial | None) -> Finding | None:
    trials = [(now, evidence.traffic), *([(reference, evidence.reference)] if reference else [])]
    for trial, samples in trials:
        if learned := relearned_map(trial, samples, bool(evidence.doubts)):
            message = (
                f"{trial.first:.0%} of first drafts are right, and {learned:.0%} under a map learned from a few replies. "
                "So d2t does not name the tokens that the output rows were trained for."
            )
            fix = f"Export it again with its own map, or train a new head: {evidence.distill}"
            return Finding("vocab_map", "error", message, fix)
    if reference and max(now.first, reference.first) < DEAD:
        message = (
            f"{now.first:.0%} of first drafts are right here, and {reference.first:.0%} on the reference prompts, "
            "however the head is wired. It was trained for another target, or not at all."
        )
        return Finding("wrong_target", "error", message, f"Train a head for this target: {evidence.distill}")
    return None


def _rope_findings(evidence: Evidence, now: Trial, tried: Sequence[Experiment]) -> Iterator[Finding]:
    """A rope of the head's own is no fault if the head was trained with it."""
    theirs, ours = evidence.target.rope, now.wiring.spec.rope
    for each in tried if theirs and not ours.turns_like(theirs) else ():
        if each.kind == "rope" and theirs and each.after.wiring.spec.rope.turns_like(theirs):
            message = (
                f"The head's rope is {ours.parameters()}, and the target's is {theirs.parameters()}. On these requests the "
                f"length is {each.before.length:.2f} with its own and {each.after.length:.2f} with the target's."
            )
            yield Finding(
                "rope_mismatch",
                "info" if each.before.beats(each.after, SMALLEST_GAIN) else "warning",
                message,
                MOVE_ROPE,
            )
            return


def find_causes(evidence: Evidence) -> tuple[dict[str, Any], list[Finding]]:
    bench = evidence.bench
    given = bench.run(evidence.traffic, bench.as_given)
    tried, helped, now = repair(bench, evidence.traffic, given, evidence.target)
    reference = bench.run(evidence.reference, now.wiring) if evidence.reference else None
    if fault := _beyond_rewiring(evidence, now, reference):
        findings = [fault]
    else:
        findings = [
            *(_repair_finding(each, evidence) for each in helped),
            *mismatches(evidence, now, reference),
        ]
    if all(each.kind != "rope" for each in helped):
        findings += _rope_findings(evidence, given, tried)
    covered, most = ceiling(bench.head.draft_ids, evidence.traffic, bench.k)
    return total(given.scores, bench.k).figures() | {
        "reference_acceptance_length": reference and reference.length,
        "vocab_coverage": covered,
        "vocab_ceiling": most,
        "layers_tried": list(bench.layers),
        "experiments": [{e.kind: e.value, "before": e.before.length, "after": e.after.length} for e in tried],
    }, findings
