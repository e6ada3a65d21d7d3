"""A head beside its baselines, by source, script and k, and whether to ship it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eagle_train.acceptance import Acceptance
from eagle_train.assess.intervals import Group, gain_interval, length_interval
from eagle_train.assess.report.notes import ScoredReply
from eagle_train.assess.report.speedup import round_cost
from eagle_train.drafts.base import HeadSpec
from eagle_train.target.spec import TargetSpec
from eagle_train.training.scoring import total

WORTHWHILE_SPEEDUP = 1.1
FEWEST_CONVERSATIONS = 10
NAMES = {"head": "this head", "old_head": "the old head", "ngram": "n-gram drafting"}


def _summary(groups: Sequence[Group], k: int) -> dict[str, Any]:
    figures = Acceptance.of((count for _, rounds in groups for count in rounds), k).figures()
    del figures["k"]
    return figures | {"interval": list(length_interval(groups))}


def _groups(replies: Sequence[ScoredReply], k: int) -> list[Group]:
    return [(reply.request.conversation, reply.scored.rounds[k]) for reply in replies]


def _by(label: Callable[[ScoredReply], str], replies: Sequence[ScoredReply], k: int) -> list[dict[str, Any]]:
    members = defaultdict(list)
    for reply in replies:
        members[label(reply)].append(reply)
    return [{"name": name, **_summary(_groups(own, k), k)} for name, own in sorted(members.items())]


def appraise(
    replies: Sequence[ScoredReply],
    k: int,
    spec: HeadSpec,
    target: TargetSpec,
    old: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """`old` has the rounds of the head that this one would replace, by request."""
    ours = _groups(replies, k)
    others = {"ngram": [(reply.request.conversation, reply.ngram_rounds) for reply in replies]}
    if old and (
        known := [(r.request.conversation, old[r.scored.key]) for r in replies if r.scored.key in old]
    ):
        others = {"old_head": known} | others
    comparison = {"head": _summary(ours, k)} | {
        name: _summary(groups, k) | {"gain_interval": list(gain_interval(ours, groups))}
        for name, groups in others.items()
    }
    by_k = []
    for depth in replies[0].scored.rounds:
        length = total((reply.scored for reply in replies), depth).length
        speedup = length / round_cost(spec, target, depth)
        by_k.append({"k": depth, "acceptance_length": length, "expected_speedup": speedup})
    return {
        "conversations": len({reply.request.conversation for reply in replies}),
        "comparison": comparison,
        "by_source": _by(lambda reply: reply.request.source, replies, k),
        "by_script": _by(lambda reply: reply.request.script, replies, k),
        "by_k": by_k,
        "best_k": max(by_k, key=lambda row: row["expected_speedup"])["k"],
    }


def _speed_check(result: Mapping[str, Any]) -> tuple[bool, str]:
    """At the k that was measured, which is also that of the serve commands."""
    k, hint = result["k"], ""
    if timed := [row for row in result.get("speed", []) if "speedup" in row]:
        best = max(timed, key=lambda row: row["speedup"])
        speedup, where = best["speedup"], f"The best measured speed-up, at concurrency {best['concurrency']},"
    else:
        expected = {row["k"]: row["expected_speedup"] for row in result["by_k"]}
        speedup, best = expected[k], expected[result["best_k"]]
        where = f"The estimated speed-up at low load, with k = {k},"
        if best >= WORTHWHILE_SPEEDUP:
            hint = f" With k = {result['best_k']} it is {best:.2f}×: `eval -k {result['best_k']} --report` judges that."
    enough = speedup >= WORTHWHILE_SPEEDUP
    return enough, f"{where} is {speedup:.2f}×" + ("." if enough else f", under {WORTHWHILE_SPEEDUP}×.{hint}")


def _not_run(result: Mapping[str, Any]) -> list[str]:
    missing = [f"{f['message']} {f['fix']}".strip() for f in result["findings"] if f["code"] == "not_run"]
    if (runtime := result.get("runtime", {"reason": "`verify` runs this check"})).get("reason"):
        missing.append(f"Lossless generation was not checked: {runtime['reason']}.")
    if unchecked := result.get("data", {}).get("unchecked"):
        missing.append(f"Not checked on the teacher's servers: {unchecked}.")
    return missing


def decide(result: Mapping[str, Any]) -> dict[str, Any]:
    """From an appraisal, its findings and any measured speed. Every check that ran must pass."""
    errors = [finding["code"] for finding in result["findings"] if finding["severity"] == "error"]
    not_run = _not_run(result)
    clean = f"No check{' that ran' * bool(not_run)} found an error."
    checks = [(not errors, f"The checks found errors: {', '.join(errors)}." if errors else clean)]
    checks.append(_speed_check(result))
    for name, other in result["comparison"].items():
        if name != "head":
            low, high = other["gain_interval"]
            verdict = "is longer than" if low > 0 else "is not clearly longer than"
            checks.append(
                (
                    low > 0,
                    f"Its acceptance length {verdict} that of {NAMES[name]}: {low:+.2f} to {high:+.2f}.",
                )
            )
    if (count := result["conversations"]) < FEWEST_CONVERSATIONS:
        checks.append(
            (False, f"It was measured on too few conversations to judge: {count}. Give more traffic.")
        )
    return {
        "ship": all(passed for passed, _ in checks),
        "checks": [{"passed": passed, "message": message} for passed, message in checks],
        "not_run": not_run,
    }
