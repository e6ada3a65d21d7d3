"""Redaction, and that no traffic text reaches anything but the file that was asked for."""

import json
import stat
import traceback

import pytest
from typer.testing import CliRunner

from eagle_train.cli import app
from eagle_train.commands.ingest import ingest
from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.traffic.redact import redact_text

MARKER = "Zq7marker"
FAULTY = [
    f'{{"messages": [{{"role": "user", "content": "{MARKER}',
    f"{MARKER} in plain words",
    f"{{'prompt': '\\d {MARKER}', 1 is 1: {MARKER}}}",
    json.dumps({MARKER: MARKER}),
    json.dumps({"messages": [{"role": MARKER, "content": MARKER}]}),
    json.dumps({"messages": [{"role": "user", "content": [{"type": MARKER}]}]}),
    json.dumps({"prompt": MARKER, "temperature": MARKER}),
]


@pytest.fixture
def invoke(monkeypatch):
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    return lambda *arguments: CliRunner().invoke(app, ["ingest", *map(str, arguments)])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_ingest_locates_faults_and_shows_no_text(invoke, chat, tmp_path, recwarn, flags):
    source, out = tmp_path / "in.jsonl", tmp_path / "new/out.jsonl"
    source.write_text("\n".join([json.dumps(chat(MARKER, session_id=MARKER, model=MARKER)), *FAULTY]))
    result = invoke(source, "--out", out, *flags)
    assert result.exit_code == 0
    assert MARKER not in result.output + str([warning.message for warning in recwarn])
    assert all(f"in.jsonl:{line}" in result.stderr for line in range(2, 9))
    assert MARKER in out.read_text()
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    if flags:
        found = json.loads(result.stdout)
        assert (found["conversations"], sum(found["skipped"].values())) == (1, len(FAULTY))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("line", FAULTY)
def test_a_traceback_shows_no_text(load, line, suffix):
    with pytest.raises(InputError) as caught:
        load(line, suffix=suffix)
    assert MARKER not in "".join(traceback.format_exception(caught.value))


def test_ingest_overwrites_neither_its_input_nor_on_failure_its_output(invoke, chat, tmp_path):
    good, empty = tmp_path / "good.jsonl", tmp_path / "empty.jsonl"
    good.write_text(before := json.dumps(chat("q")))
    empty.touch()
    for source, out in ((good, good), (tmp_path, good), (empty, good), (good, tmp_path), (good, empty / "x")):
        assert invoke(source, "--out", out).exit_code == 2
    assert good.read_text() == before
    assert sorted(tmp_path.iterdir()) == [empty, good]


def test_ingest_applies_the_recipe_then_its_arguments(chat, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"q": f"{n} a@example.com"}) for n in range(5)))
    (tmp_path / "r.yaml").write_text("traffic: {limit: 1, fields: {prompt: q}}")
    out = tmp_path / "out.jsonl"
    ingest(
        tmp_path / "in.jsonl", out=out, recipe=tmp_path / "r.yaml", limit=2, settings={"traffic.redact": True}
    )
    assert [json.loads(line)["messages"][0]["content"][2:] for line in out.read_text().splitlines()] == [
        "[EMAIL]"
    ] * 2


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Mail ann.lee+x@mail.example.com.", "Mail [EMAIL]."),
        ("邮箱ann@example.com，电话13800138000。", "邮箱[EMAIL]，电话[PHONE]。"),
        ("Card 4111 1111 1111 1111, or 378282246310005.", "Card [CARD], or [CARD]."),
        (
            "+44 20 7946 0958, (202) 555-0143, 202-555-0143 or 020 7946 0958.",
            "[PHONE], [PHONE], [PHONE] or [PHONE].",
        ),
        ("KEY=sk-" + "a1" * 12, "KEY=[SECRET]"),
        ("id AKIA" + "X" * 16, "id [SECRET]"),
        ("Authorization: Bearer " + "t" * 20, "Authorization: Bearer [SECRET]"),
        ("postgres://app:hunter@db/main", "postgres://app:[SECRET]@db/main"),
        ('{"api_key": "open sesame"}', '{"api_key": "[SECRET]"}'),
        ("My password is hunter22 thanks", "My password is [SECRET] thanks"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nAB+c\n-----END RSA PRIVATE KEY-----\nb", "a\n[SECRET]\nb"),
        ("Order 4111 1111 1111 1112 on 2026-05-06 07:08:09, at 1767225600", None),
        ("pi = 3.141592653589793; host 192.168.100.200; 1,234,567.89", None),
        ("password = read_password(); my password is expired; task-runner-configuration-file", None),
    ],
)
def test_redaction(text, redacted):
    assert redact_text(text) == (redacted or text)


def test_redaction_reaches_every_part_of_a_request(load):
    mail = "ann@example.com"
    arguments = json.dumps({"to": [mail], "password": "ann", "card": 4111111111111111, "count": 3})
    turn = {
        "role": "assistant",
        "reasoning": mail,
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    rows = [
        {
            "messages": [
                {"role": "user", "content": mail, "name": mail},
                turn,
                {"role": "tool", "content": mail},
            ],
            "tools": [{"name": "f", "description": mail}],
            "chat_template_kwargs": {"user": mail},
            "stop": [mail],
            "session_id": "202-555-0143",
        },
        {"prompt": f"<s>[INST]To {mail}[/INST]", "completion": mail},
        {"prompt": [1, 2]},
    ]
    found = load(rows, redact=True, keep_replies=True)
    everything = repr([(r.messages, r.logged_reply, r.rendered) for r in found.requests]) + repr(found.rows)
    assert not any(text in everything for text in ("ann", "41111", "555-"))
    assert "'count': 3" in everything
    assert (len(found.requests), found.skipped) == (3, {"token_ids_only": 1})
