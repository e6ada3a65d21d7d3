"""Set a vLLM server that serves the head beside the prediction."""

from collections.abc import Callable, Iterable
from typing import Any

from eagle_train.acceptance import Acceptance
from eagle_train.assess.replies import Replies
from eagle_train.assess.scorer import Watch
from eagle_train.records import Finding, Request
from eagle_train.teacher.served.speculation import Served, Speculation
from eagle_train.training.scoring import Scored, total

ROUNDS_MAY_DIFFER = 0.03
"""In float32 the counts are equal. In bfloat16 the head's near-ties flip, and mostly cancel."""


def _compare(served: Served, predicted: Acceptance) -> list[Finding]:
    """By rounds: vLLM's length also counts drafts that it accepted past a reply's end."""
    if served.foreign_tokens:
        message = f"Meanwhile the server made {served.foreign_tokens:,} tokens for others, so its counters are mixed."
        return [Finding("server_busy", "warning", message, "Measure on an idle server.")]
    counted = served.counted
    if abs(counted.rounds - predicted.rounds) <= ROUNDS_MAY_DIFFER * predicted.rounds + 1:
        return []
    message = (
        f"The server took {counted.rounds:,} rounds (length {counted.length:.3f}) for tokens that this head "
        f"drafts in {predicted.rounds:,} (length {predicted.length:.3f})."
    )
    fix = (
        "Check that it serves this very head, with the same overrides, within the head's context, "
        "and without enable_adaptive_verification."
    )
    return [Finding("server_mismatch", "error", message, fix)]


def against_server(
    speculation: Speculation,
    replies: Replies,
    requests: Callable[[], Iterable[Request]],
    count: int,
    watch: Watch,
) -> tuple[dict[str, Any], list[Scored], list[Finding]]:
    """The prediction for the very tokens that the server returned, at the server's own k."""
    served = speculation.serve(requests(), count, replies.take)
    speed = speculation.speed(requests(), replies.recipe.eval.concurrency)
    # An upgrade of the engine can change acceptance, so a measurement names it.
    counted = served.counted.figures()
    measured, findings = {"server": counted | {"version": speculation.server.version()}, "speed": speed}, []
    if losing := ", ".join(str(row["concurrency"]) for row in speed if row.get("speedup", 1) < 1):
        message = f"With the head, the server is slower than without at concurrency {losing}."
        findings = [
            Finding("slower_under_load", "warning", message, "Use a smaller k, or no head, at that load.")
        ]
    if error := replies.no_states:
        message = f"These are the server's counts, and nothing was predicted. {error.cause}."
        return counted | measured, [], [*findings, Finding("not_run", "info", message, error.fix)]
    scores = replies.scorer.score(
        watch(replies.with_states((), count - replies.skipped.total()), counted["k"]), counted["k"]
    )
    result = replies.figures(scores, counted["k"])
    return result | measured, scores, _compare(served, total(scores, counted["k"])) + findings
