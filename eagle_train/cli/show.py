"""Results, worded for a terminal."""

from typing import Any

Result = dict[str, Any]


def table(rows: dict[str, Any]) -> str:
    width = max(map(len, rows), default=0) + 2
    return "\n".join(f"{label:<{width}}{value}" for label, value in rows.items() if value is not None)


def sections(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def findings(result: Result) -> str:
    return "\n".join(
        f"{f['severity']} [{f['code']}] {f['message']} {f['fix']}".rstrip() for f in result["findings"]
    )


def counts(by_reason: dict[str, int]) -> str | None:
    return "; ".join(f"{count:,}: {reason}" for reason, count in by_reason.items()) or None


def acceptance(result: Result) -> dict[str, Any]:
    return {
        "Acceptance length": f"{result['acceptance_length']:.3f} at k = {result['k']}, over {result['rounds']:,} rounds",
        "Per position": ", ".join(f"{rate:.3f}" for rate in result["per_position"]),
    }


def _data(result: Result) -> dict[str, Any]:
    data = result["data"]
    return {
        "Requests": ", ".join(f"{count:,} {split}" for split, count in data["requests"].items()),
        "Replies": f"{data['replies']:,}, of {data['reply_tokens']:,} tokens; {data['replies_cut']:,} cut by the token limit",
        "Skipped rows": counts((result.get("traffic") or {}).get("skipped", {})),
        "Skipped requests": counts(data["skipped"]),
        "States": f"{data['stored_bytes'] / 1e9:,.2f} GB, by {data['capture']}" if data["captured"] else None,
    }


def stage(result: Result) -> str:
    return table(_data(result) | {"Run": result["run"], "Head": result.get("head")})


def distill(result: Result) -> str:
    training, runtime = result["training"], result["runtime"]
    old = training["old_head"]
    rows = _data(result) | {
        "Checkpoint": "the old head"
        if training["kept_old_head"]
        else f"step {training['best_step']:,} of {training['steps']:,}",
        **acceptance(result),
        "Old head": old and f"{old['test']:.3f}",
        "On replay": f"{result['replay_acceptance_length']:.3f}"
        if "replay_acceptance_length" in result
        else None,
        "Old head on replay": f"{old['replay_test']:.3f}" if old and "replay_test" in old else None,
        "Lossless": runtime["status"] + (f" ({runtime['reason']})" if "reason" in runtime else ""),
        "Head": result["head"],
    }
    return sections(table(rows), findings(result), f"Serve it with:\n{result['serve_command']}")


def evaluation(result: Result) -> str:
    def buckets(name: str) -> str:
        return ", ".join(f"{row['acceptance_length']:.2f} up to {row['up_to']:,}" for row in result[name])

    rows = acceptance(result) | {
        "By context": buckets("by_context"),
        "By reply position": buckets("by_reply_position"),
        "Replies": f"{result['replies']:,}; {result['replies_cut']:,} cut by the token limit",
        "Skipped requests": counts(result["skipped"]),
    }
    return sections(table(rows), findings(result))
