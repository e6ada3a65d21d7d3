"""The results of `refresh` and `deploy`, worded for a terminal."""

from eagle_train.cli.show import Result, findings, sections, table


def _change(before: float | None, after: float | None) -> str | None:
    return " to ".join(f"{each:.3f}" for each in (before, after) if each) or None


def _servers(result: Result) -> dict[str, str]:
    rows = {}
    for row in result.get("servers", ()):
        counted = _change(*(row.get(when, {}).get("acceptance_length") for when in ("before", "after")))
        rows[row["url"]] = (
            row["status"]
            + (f"; acceptance length {counted}" if counted else "")
            + " on probes" * row.get("probed", False)
        )
    return rows


def _closing(result: Result) -> str:
    lines = (
        f"To restart {row['url']}:\n{row['restart_command']}"
        for row in result.get("servers", ())
        if "restart_command" in row
    )
    return sections(findings(result), *lines)


def deployed(result: Result) -> str:
    return sections(table({"Head": result["head"]} | _servers(result)), _closing(result))


def refreshed(result: Result) -> str:
    rows = {
        "Outcome": f"{result['outcome'].capitalize()}. {result['reason']}".strip(),
        "New conversations": f"{result['conversations']:,}" if result.get("conversations") else None,
        "On the new traffic": _change(result["before"], result["after"]),
        "On the old traffic": _change(result.get("old_before"), result.get("old_after")),
        "Generation": result["generation"],
        "Kept": ", ".join(str(each["number"]) for each in result["generations"] if each["kept"]) or None,
        "Head": result["head"],
        "Report": result["report"],
    }
    return sections(table(rows | _servers(result)), _closing(result))
