"""Measure `ingest`'s peak memory on the costliest rows, just inside the limits and far past them.

    python scripts/bench_rows.py

Each file holds one small row and one large one, and is read in a new process.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from eagle_train.traffic.skips import MAX_ROW_CHARACTERS, MAX_ROW_SYMBOLS
from eagle_train.traffic.values import MAX_LITERAL_SYMBOLS

CHILD = """
import json, logging, re, sys
from eagle_train import ingest
logging.disable()
skipped = ingest([sys.argv[1]], out=sys.argv[2])["skipped"]
print(json.dumps([skipped, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024]))
"""
SMALL = '{"prompt": "Hi"}'
TURN = '{"role":"user","content":"ab"},{"role":"assistant","content":"cd"},'
NESTED = json.dumps('{"name":"f","parameters":{"enum":[' + "{}," * 100_000 + '"ab",' * 340_000 + "1]}}")
WIDE = MAX_ROW_CHARACTERS // 4


def lines(row: str) -> str:
    return f"{SMALL}\n{row}\n"


def document(row: str) -> str:
    return f"[\n {SMALL},\n {row}\n]"


def docker(row: str) -> str:
    text = lines(row)
    parts = (line[at : at + 16384] for line in text.splitlines(True) for at in range(0, len(line), 16384))
    return "".join(json.dumps({"log": part, "stream": "stdout", "time": ""}) + "\n" for part in parts)


def cell(text: str) -> str:
    return (
        'messages,prompt\n"[{""role"":""user"",""content"":""Hi""}]",\n"' + text.replace('"', '""') + '",\n'
    )


def said(text: str) -> str:
    return '{"messages":[{"role":"user","content":"' + text + '"}]}'


ROWS: dict[str, Callable[[float], str]] = {
    "ASCII text": lambda share: said("a" * int(share * MAX_ROW_CHARACTERS)),
    "ASCII text with an escaped emoji": lambda share: said(
        "a" * int(share * MAX_ROW_CHARACTERS) + r"\ud83d\ude00"
    ),
    "accents with an escaped emoji": lambda share: said(
        "é" * int(share * MAX_ROW_CHARACTERS * 2 / 3) + r"\ud83d\ude00"
    ),
    "emoji": lambda share: said("😀" * int(share * WIDE)),
    "empty objects": lambda share: '{"messages":[' + "{}," * int(share * MAX_ROW_SYMBOLS / 3) + "{}]}",
    "nested lists": lambda share: '{"messages":[' + "[[[[]]]]," * int(share * MAX_ROW_SYMBOLS / 9) + "{}]}",
    "short turns": lambda share: '{"messages":[' + (TURN * int(share * MAX_ROW_SYMBOLS / 20))[:-1] + "]}",
    "JSON in strings": lambda share: '{"prompt":"Hi","tools":[' + ",".join([NESTED] * int(share * 9)) + "]}",
    "token ids": lambda share: '{"prompt":[' + "123456," * int(share * MAX_ROW_SYMBOLS / 2) + "1]}",
    "a Python list": lambda share: "{'prompt':[" + "1," * int(share * MAX_LITERAL_SYMBOLS / 2) + "1]}",
}
FILES = {
    f"{name}, {form.__name__}": (form, row) for name, row in ROWS.items() for form in (lines, document)
} | {
    "ASCII text, in Docker's parts": (docker, ROWS["ASCII text"]),
    "emoji, in Docker's parts": (docker, ROWS["emoji"]),
    "text, a cell": (cell, lambda share: said("a" * int(share * MAX_ROW_CHARACTERS / 2))[12:-1]),
    "a Python list, a cell": (
        cell,
        lambda share: "['a'," + "1," * int(share * MAX_LITERAL_SYMBOLS / 2) + "1]",
    ),
    "empty cells": (lambda row: f"prompt,reply\nHi,\n{row}\n", lambda share: "ab," * int(share * 1_790_000)),
}


def main() -> None:
    highest = 0
    for name, (form, row) in FILES.items():
        for share in (0.99, 5):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "rows.gz")
                path.write_bytes(gzip.compress(form(row(share)).encode(), 0))
                command = [sys.executable, "-c", CHILD, str(path), str(Path(folder, "out.jsonl"))]
                skipped, peak = json.loads(subprocess.check_output(command))
            highest = max(highest, peak)
            print(f"{name}, at {share} of the limit: {peak / 1e6:.0f} MB, {', '.join(skipped) or 'read'}")
    print(f"The highest peak is {highest / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
