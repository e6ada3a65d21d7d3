"""Acceptance figures from scored replies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from eagle_train.acceptance import Acceptance
from eagle_train.drafts.base import HeadSpec
from eagle_train.records import Finding
from eagle_train.training.scoring import Scored, total

SHORTEST_CONTEXT = 256
LOW_FIRST_DRAFT = 0.4
"""Below this share of first drafts accepted, speculation seldom pays for itself."""


def bucket(size: int, smallest: int) -> int:
    """Its upper bound. They double."""
    return max(smallest, 1 << (size - 1).bit_length())


def _rounds(scores: Iterable[Scored], k: int, *, with_prompt: bool) -> Iterator[tuple[int, int]]:
    """The tokens before each round, and the drafts that it accepted."""
    for scored in scores:
        position = 1 + scored.prompt_tokens * with_prompt
        for accepted in scored.rounds[k]:
            yield position, accepted
            position += accepted + 1


def _by_size(rounds: Iterable[tuple[int, int]], smallest: int, k: int) -> list[dict[str, Any]]:
    """Group (size, accepted) pairs into buckets."""
    buckets = defaultdict(list)
    for size, accepted in rounds:
        buckets[bucket(size, smallest)].append(accepted)
    return [
        {"up_to": bound, "rounds": len(counts), "acceptance_length": Acceptance.of(counts, k).length}
        for bound, counts in sorted(buckets.items())
    ]


def figures(scores: Sequence[Scored], k: int) -> dict[str, Any]:
    return total(scores, k).figures() | {
        "replies": len(scores),
        "by_context": _by_size(_rounds(scores, k, with_prompt=True), SHORTEST_CONTEXT, k),
        "by_reply_position": _by_size(_rounds(scores, k, with_prompt=False), 16, k),
    }


def acceptance_findings(scores: Sequence[Scored], k: int, trained_context: int | None) -> list[Finding]:
    findings = []
    first = total(scores, k).figures()["per_position"][0]
    if first < LOW_FIRST_DRAFT:
        message = f"Only {first:.0%} of first drafts are accepted."
        findings.append(Finding("low_acceptance", "warning", message, "`eagle-train diagnose` says why."))
    if trained_context and (longer := sum(scored.prompt_tokens > trained_context for scored in scores)):
        message = f"{longer:,} of {len(scores):,} prompts are longer than any training sample ({trained_context:,} tokens)."
        findings.append(
            Finding("long_context", "warning", message, "Add long requests to the training traffic.")
        )
    return findings


def approximation_findings(scores: Sequence[Scored], spec: HeadSpec, title: str) -> list[Finding]:
    limit = spec.exact_context
    if not (
        limit and (longer := sum(each.prompt_tokens + len(each.first_drafts) > limit for each in scores))
    ):
        return []
    message = (
        f"The figures of {title} are approximate on {longer:,} of {len(scores):,} replies. Past {limit:,} tokens, "
        "vLLM has it attend only to some positions, and eagle-train to all."
    )
    return [Finding("approximate", "warning", message, "`eval --server` gives vLLM's own count.")]
