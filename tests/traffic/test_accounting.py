"""Every row is used or counted, and ordinary files are read."""

import io
import json
import zipfile

import pytest

from eagle_train.errors import InputError
from eagle_train.traffic import rendered, values

PROMPTS = [f"Question {number}" for number in range(1000)]


@pytest.mark.parametrize(
    ("delimiter", "strays", "lost"),
    [
        ("\t", {108: '"Tall, she said'}, []),
        ("\t", {108: '"Tall" she said', 500: '"Short'}, []),
        ("\t", {108: '"Tall', 900: 'A nail of 12"'}, []),
        ("\t", {108: '"Tall', 110: 'A nail of 12"'}, []),
        (",", {108: '"Tall'}, [108]),
        (";", {108: '"Tall', 900: 'A nail of 12"'}, [108]),
    ],
)
def test_a_stray_quote_costs_at_most_its_own_row(load, delimiter, strays, lost):
    prompts = [strays.get(number, prompt) for number, prompt in enumerate(PROMPTS)]
    found = load(
        f"prompt{delimiter}reply\n" + "".join(f"{each}{delimiter}ok\n" for each in prompts), suffix=".csv"
    )
    assert found.prompts == [[each] for number, each in enumerate(prompts) if number not in lost]
    assert found.lines == ({"malformed": [number + 2 for number in lost]} if lost else {})
    assert found.summary["rows"] == {"found": 1000, "used": 1000 - len(lost)}


def test_two_stray_quotes_around_uneven_rows(load):
    rows = ['"Tall\tok', "", "No reply", *(f"{prompt}\tok" for prompt in PROMPTS), 'A nail of 12"\tok']
    found = load("\n".join(["prompt\treply", *rows]), suffix=".tsv")
    assert (len(found.requests), found.lines) == (1002, {"malformed": [4]})


def test_quoted_cells_still_span_lines_and_a_cut_one_gives_no_prompts(load):
    code, verse = "def f():\n\treturn 1", "Roses,\nviolets,\nsugar"
    assert load('prompt\treply\n"a\tb\nc"\tok\n', suffix=".tsv").prompts == [["a\tb\nc"]]
    assert load(f'id\tprompt\n1\t"{code}"\n', suffix=".tsv").prompts == [[code]]
    found = load(f'prompt,reply\n"{verse}",ok\n"Cut here\nand here\nand here', suffix=".csv")
    assert (found.prompts, found.lines) == ([[verse]], {"malformed": [5, 6, 7]})


def test_every_file_in_a_folder_is_read_or_counted(load, chat, tmp_path):
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("more.jsonl", json.dumps(chat("zipped")))
    (tmp_path / "part-00000").write_text(json.dumps(chat("bare")))
    (tmp_path / "app.log.2026-05-06T07").write_text(json.dumps(chat("rotated")))
    (tmp_path / "LICENSE").write_text("Permission is granted.\n")
    (tmp_path / "binary").write_bytes(b"\x7fELF\0\0\0")
    (tmp_path / "asks.txt").write_text("typed\n")
    found = load(tmp_path)
    assert found.prompts == [["rotated"], ["typed"], ["bare"]]
    assert found.skipped == {"other_file": 1, "malformed": 1, "unreadable_file": 1}
    (tmp_path / "rows.bak").write_text(json.dumps(chat("named")))
    assert load(tmp_path, tmp_path / "rows.bak").prompts[-1] == ["named"]


def test_a_prompt_on_each_line(load):
    prompts = [
        "# Is this a heading?",
        "Fix {this}: [1, 2]",
        '"Quoted", she said',
        "What is 12:30:00 in words?",
        *PROMPTS,
    ]
    for suffix in (".txt", ""):
        found = load("\ufeff" + "\r\n\r\n".join(prompts), suffix=suffix)
        assert (found.prompts, found.skipped) == ([[prompt] for prompt in prompts], {})
    for few in (["Meet at 10:30:00?", "Shorten, text", "Hi"], ["cat | wc does what?", "ls | wc does what?"]):
        assert load("\n".join(few), suffix=".txt").prompts == [[prompt] for prompt in few]
    with pytest.raises(InputError):
        load("2026-05-06 07:08:09 Started\nTraceback\n2026-05-06 07:08:10 Stopped\n", suffix=".txt")


def test_lists_of_strings(load):
    prompts = ["One,\ntwo", '{"a": 1}', "Où?"]
    for text in (
        json.dumps(prompts),
        json.dumps(prompts, indent=2),
        f"```json\n{json.dumps(prompts)}\n```\n",
        json.dumps({"prompts": prompts}),
        "\n".join(map(json.dumps, prompts)),
    ):
        found = load(text, suffix=".json")
        assert (found.prompts, found.skipped) == ([[prompt] for prompt in prompts], {})


@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [None, [7, 3]])
def test_what_pandas_writes(load, chat, orient, index):
    import pandas

    frames = [
        pandas.DataFrame({"prompt": ["a", "b"], "completion": ["A", None]}, index=index),
        pandas.DataFrame([chat("a", "A"), chat("b")], index=index),
    ]
    for frame in frames:
        found = load(frame.to_json(orient=orient), suffix=".json")
        assert (found.texts, found.skipped) == ([["a", "A"], ["b"]], {})
    assert load(frames[0]["prompt"].to_json(), suffix=".json").texts == [["a"], ["b"]]
    assert load(frames[0].set_axis(["x", "y"]).to_json(), suffix=".json").texts == [["a", "A"], ["b"]]


def test_rows_that_only_resemble_an_agents_notes_are_not_lost(load, chat):
    rows = [
        {"type": "chat", "session_id": "s", "question": "asked"},
        {"type": "chat", "session_id": "s", "query": "unknown"},
        {"type": "llm-call", "session_id": "s", "message": "Called", "payload": chat("wrapped")},
        {"prompt": "a column", "llm.model": "m", "gen_ai.system": "x"},
        {"message": "Called", "extra": {"deep": [chat("hidden")]}},
    ]
    found = load(rows)
    assert (found.prompts, found.lines) == (
        [["asked"], ["wrapped"], ["a column"]],
        {"unknown_format": [2, 5]},
    )


def test_calls_that_generate_nothing(load, chat):
    rows = [
        {"path": "/tokenize", "request": {"model": "m", "prompt": "a"}},
        {"request": {"url": "http://llm/v1/messages/count_tokens", "body": chat("b")}},
        {"request": chat("c"), "response": {"count": 1, "max_model_len": 9, "tokens": [1]}},
        {"url": "/v1/embeddings", "body": {"input": "d"}},
        {"request": {"input": "e"}, "response": {"data": [{"embedding": [0.1]}]}},
        {"path": "/data/images/cat", "url": "https://example.org/score", "prompt": "a page"},
    ]
    found = load(rows)
    assert (found.prompts, found.lines) == ([["a page"]], {"not_chat": [1, 2, 3, 4, 5]})


@pytest.mark.parametrize(
    ("module", "limit", "row"),
    [
        (values, "MAX_LITERAL_SYMBOLS", lambda size: repr({"prompt": [1] * (size // 2)})),
        (rendered, "MOST_TURNS", lambda size: json.dumps({"prompt": "[INST]q[/INST]" * (size // 2)})),
    ],
)
def test_both_sides_of_a_limit(load, monkeypatch, module, limit, row):
    monkeypatch.setattr(module, limit, 100)
    found = load(f"{row(90)}\n{row(110)}\n")
    assert (len(found.rows), found.lines) == (1, {"too_long": [2]})


def test_the_limit_on_values_counts_those_in_strings_but_not_prose(load, chat):
    most = values.MAX_ROW_SYMBOLS
    rows = [
        {"prompt": [7] * (most // 2 - 9)},
        chat("a, " * most),
        {"prompt": [8] * (most // 2)},
        {"prompt": "q", "tools": ["{}" * (most // 4)] * 3},
    ]
    found = load(rows)
    assert (len(found.rows), found.lines) == (2, {"too_long": [3, 4]})


def test_a_large_parquet_row_costs_only_itself(load):
    import pyarrow.parquet

    texts, data = ["a" * 7 * 2**20, "b" * 9 * 2**20, "c"], io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": texts}), data)
    found = load(data.getvalue())
    assert (found.prompts, found.lines) == ([[texts[0]], ["c"]], {"too_long": [2]})


@pytest.mark.parametrize(("letter", "most"), [("a", 3200), ("é", 2133), ("你", 1280), ("😀", 800)])
def test_wider_text_has_a_lower_limit(load, monkeypatch, letter, most):
    monkeypatch.setattr(values, "MAX_ROW_CHARACTERS", 3200)
    found = load("\n".join(letter * size for size in (most - 40, most + 1)), suffix=".txt")
    assert (len(found.rows), found.lines) == (1, {"too_long": [2]})
