"""Acceptance by context length under a YaRN override: a head trained on short prompts, one trained on long
ones, and the latter with YaRN dropped from its config. A long prompt is a short one after a system message
of passages. Scoring uses other queries and other passages than training."""

import argparse
import json
import shutil
from itertools import cycle
from pathlib import Path

import eagle_train

YARN = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 4.0, "original_max_position_embeddings": 2048}
OPTIONS = {
    "recipe": "smollm2-135m",
    "hf_overrides": {"rope_parameters": YARN},
    "max_tokens": 48,
    "settings": {"train.branches": 0},
}
CHARACTERS = 3500, 7500, 15000
"""Of system messages that end up under 1,024, 2,048 and 4,096 tokens."""
TRAINED, SCORED = 360, 64


def texts(path: Path) -> list[str]:
    return [json.loads(line)["messages"][-1]["content"] for line in path.read_text().splitlines()]


def write(path: Path, queries: list[str], systems: list[str]) -> Path:
    rows = (
        {
            "messages": [{"role": "system", "content": system}] * bool(system)
            + [{"role": "user", "content": query}]
        }
        for query, system in zip(queries, cycle(systems))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=Path, required=True, help="chat JSONL")
    parser.add_argument("--passages", type=Path, required=True, help="chat JSONL with long messages")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    arguments = parser.parse_args()
    out, queries = arguments.out, texts(arguments.queries)
    out.mkdir(exist_ok=True)
    text = "\n\n".join(passage for passage in texts(arguments.passages) if len(passage) > 500)
    systems = [text[at * max(CHARACTERS) :][:size] for at, size in enumerate(2 * CHARACTERS)]

    for name, own in {"short": [""], "long": systems[:3]}.items():
        traffic = write(out / f"{name}.jsonl", queries[SCORED : SCORED + TRAINED], own)
        eagle_train.train(traffic=traffic, out=out / name, **OPTIONS)
    dropped = shutil.copytree(out / "long/head", out / "dropped/head", dirs_exist_ok=True) / "config.json"
    dropped.write_text(json.dumps(json.loads(dropped.read_text()) | {"rope_parameters": {"rope_theta": 1e5}}))

    scored = write(out / "scored.jsonl", queries[:SCORED], ["", *systems[3:]])
    eagle_train.capture(traffic=scored, out=out / "scored", **OPTIONS)
    for name in ("short", "long", "dropped"):
        result = eagle_train.evaluate(out / name / "head", traffic=scored, from_run=out / "scored", **OPTIONS)
        print(json.dumps({"head": name, "by_context": result["by_context"]}))


if __name__ == "__main__":
    main()
