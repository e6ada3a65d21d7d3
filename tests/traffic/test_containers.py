"""Files as people save them, damaged files, and the limits."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle_train.errors import InputError
from eagle_train.traffic import values
from eagle_train.traffic.containers import streams

TEXTS = [['Où, "là"; 你好\n\u2028😀', "oui"], ["two"]]
ROWS = [
    {"messages": [{"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)]}
    for texts in TEXTS
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"
DOCUMENT = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


CELLS = [["prompt", "completion"], TEXTS[0], ["two", ""]]
LAYOUTS = {
    "jsonl": JSONL,
    "no last newline": JSONL.rstrip(),
    "blank lines": f"\n \n{LINES[0]}\n\n\t\n{LINES[1]}\n\n",
    "joined files": f"{LINES[0]}\ufeff{LINES[1]}\n",
    "commas": f"{LINES[0]},\n{LINES[1][:-1]},}}\n",
    "fenced": f"```json\n{JSONL}```\n",
    "reprs": "\n".join(map(repr, ROWS)),
    "lists of messages": "\n".join(json.dumps(row["messages"]) for row in ROWS),
    "document": DOCUMENT,
    "minified": json.dumps(ROWS),
    "unindented": json.dumps(ROWS, indent=0),
    "fenced document": f"```json\n{DOCUMENT}\n```",
    "typed document": "// note\n" + DOCUMENT.replace('"oui"', '"oui", // why'),
    "pretty rows": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "list of lists": json.dumps([row["messages"] for row in ROWS], indent=1),
    "wrapped": json.dumps({"data": ROWS}, indent=1),
    "csv": table(CELLS),
    "semicolons": "sep=;\n" + table(CELLS, delimiter=";"),
    "tabs": table(CELLS, delimiter="\t"),
    "title": table([["Export, May"], [], [" Prompt ", "COMPLETION", ""], *CELLS[1:], ["", ""]]),
    "repeated header": table([*CELLS[:2], CELLS[0], CELLS[2]]),
    "repr cells": table([["messages"], *([repr(row["messages"])] for row in ROWS)]),
}
SAVINGS = [
    lambda text: text.encode(),
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: text.replace("\n", "\r").encode("utf-16-be"),
    lambda text: gzip.compress(text.encode()),
    lambda text: b"".join(zstandard.compress(half.encode()) for half in (text[:9], text[9:])),
    lambda text: bz2.compress(text.encode()),
    lambda text: lzma.compress(text.encode(), preset=0),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_way_of_saving_gives_the_same_conversations(load, layout):
    for save in SAVINGS:
        found = load(save(LAYOUTS[layout]), suffix="")
        assert (found.texts, found.skipped) == (TEXTS, {})


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(min_size=1).map(lambda text: f"Q{text}"), min_size=1, max_size=4, unique=True))
def test_any_text_survives_each_container(load, chat, texts):
    rows = [chat(text) for text in texts]
    cells = table([["messages"], *([json.dumps(row["messages"], ensure_ascii=False)] for row in rows)])
    for source in (rows, json.dumps(rows, indent=1, ensure_ascii=False), cells):
        assert load(source).prompts == [[text] for text in texts]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from([JSONL, DOCUMENT, json.dumps(ROWS)]), st.integers(1, 400))
def test_a_file_cut_anywhere_gives_whole_rows_and_says_so(load, text, length):
    data = text.encode()[:length]
    try:
        found = load(data)
    except InputError:
        assert b'"two"' not in data
        return
    assert found.texts == TEXTS[: len(found.texts)]
    assert found.skipped or data.rstrip() in (text.encode().rstrip(), LINES[0].encode())


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_document_is_read_across_blocks_with_its_line_numbers(load, chat, indent):
    rows = [chat(f"{number} " + "é{[" * 900) for number in range(400)]
    rows[390] = {"nothing": 1}
    text = json.dumps(rows, indent=indent)
    found = load(text)
    assert found.prompts == [[row["messages"][0]["content"]] for row in rows if "messages" in row]
    assert found.lines == {"unknown_format": [max(text[: text.index("nothing")].count("\n"), 1)]}


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        (
            f'ntent": "x"}}]}}\n{LINES[0]}\n{{"messages": [\n{LINES[1]}\n{LINES[1][:20]}',
            {"malformed": [1, 3, 5]},
        ),
        (f'{{"messages": [{{"role":\n{JSONL}', {"malformed": [1]}),
        (f'[\n {LINES[0]},\n {{"messages": [oops,\n {LINES[1]}\n]', {"malformed": [3]}),
        (JSONL.encode() + '{"prompt": "café"}'.encode("cp1252"), {"not_utf8": [3]}),
        (table(CELLS).encode() + "café,x\n".encode("cp1252"), {"not_utf8": [5]}),
        (table(CELLS) + 'one, two, three\n"never closed', {"malformed": [5, 6]}),
        (gzip.compress(JSONL.encode())[:-4], {"damaged_file": [3]}),
        (JSONL + '{"messages": ' + "[" * 100_000, {"too_deep": [3]}),
        (
            JSONL + '{"prompt": "a", "chat_template_kwargs": {"a":' + "[" * 300 + "]" * 300 + "}}",
            {"too_deep": [3]},
        ),
        (JSONL + '{"prompt": __import__("os").getcwd()}', {"malformed": [3]}),
    ],
    ids=range(10),
)
def test_damage_costs_only_its_own_rows(load, source, lines):
    found = load(source)
    assert (found.texts, found.lines) == (TEXTS, lines)


def test_a_row_past_the_size_limit_is_skipped(load, chat, monkeypatch):
    for module in (streams, values):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 2**20)
    huge = chat("x" * 5 * 2**20)
    found = load([ROWS[0], huge, ROWS[1]])
    assert (found.texts, found.lines) == (TEXTS, {"too_long": [2]})
    assert load(json.dumps([*ROWS, huge])).skipped == {"too_long_document": 1}


def test_a_line_may_be_as_long_as_the_limit(monkeypatch):
    for module in (streams, values):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 3)
    lines = streams.lines(io.StringIO("abc\nabcd\n\nabc"))
    assert [getattr(line, "reason", line) for line in lines] == ["abc\n", "too_long", "\n", "abc"]


def test_a_pipe_may_deliver_a_byte_at_a_time(load, monkeypatch):
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    for save in SAVINGS:
        pipe = io.BufferedReader(Trickle(save(DOCUMENT)))
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe, isatty=lambda: False))
        assert load(Path("-")).texts == TEXTS


def test_the_nuls_that_rotation_leaves_are_not_an_encoding(load):
    assert load("\0" * 64 + JSONL).texts == TEXTS


def test_a_cell_may_exceed_the_csv_modules_default(load):
    assert load(table([["prompt"], ["x" * 200_000]])).prompts == [["x" * 200_000]]


def test_a_decompression_bomb_is_refused(load):
    for compress in (gzip.compress, zstandard.compress):
        with pytest.raises(InputError, match="expands to more than"):
            load(compress(b" " * 2**23) * 200)


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        ("", ".jsonl", "holds no requests"),
        ("a,b\n1,2\n", ".csv", "no header row"),
        (b"PK\x03\x04....", ".xlsx", "workbook"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "", "not a text"),
        (b"PAR1 cut short", ".parquet", "damaged"),
        ("just words\n", ".log", r"0\.log:1: not valid JSON"),
        (Path("/no/such/*.jsonl"), "", "No file matches"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(load, source, suffix, message):
    with pytest.raises(InputError, match=message):
        load(source, suffix=suffix)


def test_parquet_and_arrow_lose_the_keys_that_arrow_added(load, tmp_path):
    import pyarrow.feather
    import pyarrow.parquet

    def row(arguments):
        call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": [*turns, {"role": "tool", "content": "ok", "tool_call_id": "c"}]}

    rows = [row({"a": 1}), row({"b": "x"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), tmp_path / "t.arrow")
    for source in (*tmp_path.iterdir(), gzip.compress((tmp_path / "t.parquet").read_bytes())):
        found = load(source)
        assert (found.rows, found.skipped) == (load(rows).rows, {})


def test_folders_and_globs(load, chat, tmp_path):
    for name in ("day10.jsonl", "day9.jsonl", "deep/x.log.1", "notes.md", ".cache/y.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(chat(name)))
    (tmp_path / "z.csv").write_text("a,b\n")
    found = load(tmp_path, tmp_path / "day9.jsonl")
    assert found.prompts == [["day9.jsonl"], ["day10.jsonl"], ["deep/x.log.1"]]
    assert found.skipped == {"unreadable_file": 1, "other_file": 1}
    assert load(tmp_path / "**/day1*").prompts == [["day10.jsonl"]]


def run(code, *arguments, **options):
    setup = "import json, sys; from eagle_train.traffic import *; from eagle_train.recipe.traffic import *\n"
    read = "with open_traffic(sys.argv[1:], TrafficSettings(), hold_out=False) as t: rows = list(t.rows())\n"
    command = [sys.executable, "-c", setup + read + code, *arguments]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], **options))


def test_standard_input_is_read_without_heavy_imports():
    code = "print(json.dumps([rows, sorted({'torch', 'transformers', 'pyarrow', 'datasets'} & set(sys.modules))]))"
    rows, heavy = run(code, "-", input=gzip.compress(JSONL.encode()))
    assert ([{"messages": row["messages"]} for row in rows], heavy) == (ROWS, [])


def test_a_dataset_is_streamed_through_datasets(tmp_path):
    (tmp_path / "set").mkdir()
    for split, line in zip(("train", "test"), LINES, strict=True):
        (tmp_path / f"set/{split}.jsonl").write_text(line + "\n", encoding="utf-8")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache"), "USE_TORCH": "0"}
    rows = run("print(json.dumps(rows))", f"hf:{tmp_path}/set::test", f"hf:{tmp_path}/set", env=env)
    assert [{"messages": row["messages"]} for row in rows] == ROWS[::-1]
