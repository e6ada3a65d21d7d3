"""Measure `ingest` on generated JSONL: throughput, peak memory, and how time grows with size.

    python scripts/bench_ingest.py --megabytes 100 1000

Each size runs in a new process, timed from start to exit, with the output written and synced.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CHILD = """
import json, resource, sys
from eagle_train import ingest
found = ingest([sys.argv[1]], out=sys.argv[2])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([found["conversations"], found["requests"], peak]))
"""
TOOLS = [
    {"type": "function", "function": {"name": f"tool_{number}", "description": "Does a thing. " * 8}}
    for number in range(6)
]


def conversations(workload: str) -> Iterator[list[dict[str, Any]]]:
    """The rows of each conversation."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlué", k=draw.randint(2, 9))) for _ in range(5000)]
    corpus = " ".join(draw.choices(words, k=500_000))

    def say(role: str, most: int) -> dict[str, Any]:
        start = draw.randrange(len(corpus) - most)
        return {"role": role, "content": corpus[start : start + draw.randint(most // 5, most)]}

    system = say("system", 1000)
    while True:
        if workload == "short":
            yield [{"messages": [say("user", 120)]}]
            continue
        is_agent = workload == "gateway" and draw.random() < 0.2
        history, rows = [system, say("user", 500)], []
        settings = {"temperature": 0.7} | ({"tools": TOOLS} if is_agent else {})
        for turn in range(draw.randint(2, 12) if is_agent else draw.randint(1, 4)):
            rows.append({"messages": list(history), **settings})
            if is_agent:
                function = {"name": "tool_1", "arguments": json.dumps({"query": say("user", 100)["content"]})}
                call = {"id": f"call_{turn}", "type": "function", "function": function}
                history += [say("assistant", 200) | {"tool_calls": [call]}]
                history += [say("tool", 3000) | {"tool_call_id": call["id"]}]
            else:
                history += [say("assistant", 1500), say("user", 500)]
        yield rows if workload == "gateway" else rows[-1:]


def write(path: Path, size: int, workload: str) -> int:
    count = 0
    with path.open("wb") as file:
        for rows in conversations(workload):
            file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)
            count += len(rows)
            if file.tell() >= size:
                break
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument(
        "--workload",
        choices=["gateway", "chat", "short"],
        default="gateway",
        help="a row for each request, a fifth of the sessions with tools; a row for each chat; one-line questions",
    )
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.jsonl")
            rows = write(log, megabytes * 10**6, arguments.workload)
            started = time.perf_counter()
            command = [sys.executable, "-c", CHILD, str(log), str(Path(folder, "out.jsonl"))]
            result = subprocess.run(
                command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
            )
            seconds = time.perf_counter() - started
        found, requests, peak = json.loads(result.stdout)
        print(
            f"{megabytes:,} MB, {rows:,} rows, {found:,} conversations, {requests:,} requests: "
            f"{seconds:.1f} s, {megabytes / seconds:.1f} MB/s, peak {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
