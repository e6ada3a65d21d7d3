"""Where a head that is wired rightly does not suit the traffic."""

from collections.abc import Iterator
from statistics import fmean

from eagle_train.assess.diagnosis.evidence import Evidence
from eagle_train.assess.diagnosis.trial import Trial
from eagle_train.assess.diagnosis.vocabulary import ceiling
from eagle_train.assess.figures import LOW_FIRST_DRAFT
from eagle_train.records import Finding

BEHIND = 0.75
GOOD_RATE = 0.7
"""What a good head gets of each draft. A vocabulary whose ceiling is lower is the first thing to mend."""
POOR_COVERAGE = 0.95
THINKING_GAIN = 0.15
FEWEST_LONG = 3


def _thinking(evidence: Evidence, now: Trial) -> Iterator[Finding]:
    other = evidence.bench.run(evidence.other_thinking, now.wiring)
    if other.beats(now, THINKING_GAIN):
        message = f"With the thinking switch turned the other way, the length is {other.length:.2f}, not {now.length:.2f}."
        fix = f"The head learned the other mode. Train on this one: {evidence.retrain}"
        yield Finding("template_mismatch", "warning", message, fix)


def _long_context(evidence: Evidence, now: Trial, poor: bool) -> Iterator[Finding]:
    lengths = sorted(scored.prompt_tokens for scored in now.scores)
    limit = evidence.trained_context or max(2048, lengths[len(lengths) // 2])
    short = Trial(now.wiring, [scored for scored in now.scores if scored.prompt_tokens <= limit], now.k)
    long = Trial(now.wiring, [scored for scored in now.scores if scored.prompt_tokens > limit], now.k)
    if (
        len(long.scores) >= FEWEST_LONG
        and short.first >= LOW_FIRST_DRAFT
        and long.first < BEHIND * short.first
    ):
        beside = f"against {short.first:.0%} on shorter ones"
    elif poor and evidence.trained_context and not short.scores:
        beside = "and the head saw none so long"
    else:
        return
    message = f"On prompts of over {limit:,} tokens, {long.first:.0%} of first drafts are right, {beside}."
    yield Finding(
        "long_context", "warning", message, f"Train on them: {evidence.retrain} --set head.rope=target"
    )


def _first_accepted(evidence: Evidence, now: Trial) -> float:
    """The share of positions at which the first draft is the reply's token."""
    replies = {sample.key: sample.tokens[sample.prompt_length + 1 :].tolist() for sample in evidence.traffic}
    return fmean(a == b for s in now.scores for a, b in zip(s.first_drafts, replies[s.key], strict=True))


def mismatches(evidence: Evidence, now: Trial, reference: Trial | None) -> Iterator[Finding]:
    poor = now.first < max(LOW_FIRST_DRAFT, BEHIND * reference.first if reference else 0)
    if poor:
        yield from evidence.doubts
        yield from _thinking(evidence, now)

    covered, most = ceiling(evidence.bench.head.draft_ids, evidence.traffic, now.k)
    message = (
        f"The draft vocabulary has {covered:.0%} of the replies' tokens, which caps the length at {most:.2f}."
    )
    vocabulary = Finding("vocab_coverage", "warning", message, f"Grow it, and train: {evidence.retrain}")
    binding = most < sum(GOOD_RATE**step for step in range(now.k + 1))
    if covered < POOR_COVERAGE and binding:
        yield vocabulary
    yield from _long_context(evidence, now, poor)
    if poor:
        beside = f", and {reference.first:.0%} on the reference prompts" if reference else ""
        message = (
            f"The head has not learned this traffic: {now.first:.0%} of first drafts are right on it{beside}."
        )
        yield Finding("domain_shift", "warning", message, f"Train on it: {evidence.retrain}")
    elif (accepted := _first_accepted(evidence, now)) < min(LOW_FIRST_DRAFT, BEHIND * now.first):
        message = (
            f"{now.first:.0%} of first drafts are the target's top token, and only {accepted:.0%} are accepted: "
            "the replies are sampled, and often take another."
        )
        yield Finding("sampling", "warning", message, "Lower the temperature if you can, and use a small k.")
    if covered < POOR_COVERAGE and not binding:
        yield vocabulary
