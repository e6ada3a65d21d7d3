"""Whether to ship a head."""

from collections.abc import Mapping
from typing import Any

from eagle_train.assess.intervals import FEWEST_CONVERSATIONS
from eagle_train.run.incumbent import OLD_HEAD

WORTHWHILE_SPEEDUP = 1.1
CLEARLY_FASTER = 1.05
"""A timing has no interval. This margin stands in for one."""
NAMES = {"head": "this head", "old_head": OLD_HEAD, "ngram": "n-gram drafting"}


def names_in(result: Mapping[str, Any]) -> dict[str, str]:
    """Of the rows of its comparison."""
    incumbent = result.get("incumbent")
    return NAMES | ({incumbent["row"]: incumbent["title"]} if incumbent else {})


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


def _unscored(result: Mapping[str, Any]) -> str | None:
    incumbent = result.get("incumbent")
    if not (incumbent and incumbent["obstacle"]):
        return None
    title = incumbent["title"]
    return f"{title[0].upper()}{title[1:]} could not be scored. {incumbent['obstacle']}"


def _incumbent_checks(result: Mapping[str, Any]) -> list[tuple[bool, str]]:
    """Beside that of its acceptance. A timing can stand in for that one, if the user has said whose it is."""
    timed = (row for row in result.get("speed", []) if "incumbent_speedup" in row)
    ratios = {row["concurrency"]: row["incumbent_speedup"] for row in timed}
    checks = []
    if ratios:
        level = max(ratios, key=ratios.__getitem__)
        enough = ratios[level] >= CLEARLY_FASTER
        message = (
            f"Its best speed beside the incumbent's server, at concurrency {level}, is {ratios[level]:.2f}×"
        )
        checks.append((enough, message + ("." if enough else f", under {CLEARLY_FASTER}×.")))
    if not _unscored(result):
        return checks
    if not (ratios and result["incumbent_server"]["named"]):
        message = (
            "The incumbent could not be scored, so no gain over it is shown. Time the two with `eval --against`, "
            "or if you serve no such draft, pass --incumbent ngram."
        )
        return [*checks, (False, message)]
    losing = [level for level in ratios if ratios[level] < 1 / CLEARLY_FASTER]
    return checks + [
        (False, f"At concurrency {level} it is slower than the incumbent: {ratios[level]:.2f}×.")
        for level in losing
    ]


def _not_run(result: Mapping[str, Any]) -> list[str]:
    missing = [f"{f['message']} {f['fix']}".strip() for f in result["findings"] if f["code"] == "not_run"]
    missing += filter(None, [_unscored(result)])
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
    checks += [_speed_check(result), *_incumbent_checks(result)]
    for name, other in result["comparison"].items():
        if name != "head":
            low, high = other["gain_interval"]
            verdict = "is longer than" if low > 0 else "is not clearly longer than"
            checks.append(
                (
                    low > 0,
                    f"Its acceptance length {verdict} that of {names_in(result)[name]}: {low:+.2f} to {high:+.2f}.",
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
