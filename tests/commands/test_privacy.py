import shutil

import torch
import transformers

import eagle_train
from eagle_train.run.folder import StoredRun
from eagle_train.teacher.embedded import EmbeddedTeacher
from tests.support import tiny
from tests.support.runs import (
    SMALL,
    SMALL_FLAGS,
    cli,
    cli_json,
    finish,
    refused,
    replies_of,
    snapshot,
    start,
)

MARKER = "zqxMARKERzqx"


def test_a_marker_in_the_traffic_reaches_no_output(target, tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"{MARKER} {at}"}], "user": MARKER} for at in range(12)]
    rows += [
        {"messages": [{"role": "system", "content": MARKER}, {"role": "user", "content": "refuse"}]},
        {"messages": [{"role": MARKER, "content": MARKER}]},
        {"messages": [{"role": "user", "content": MARKER * 60}]},
    ]
    traffic, out = tiny.write_traffic(tmp_path / "chat.jsonl", rows), tmp_path / "run"
    traffic.write_text(f'{traffic.read_text()}{{"messages": "{MARKER}\n')
    trackers = "--set", "tracking.wandb_project=test", "--set", "tracking.tensorboard=true"
    printed = "".join(
        finish(
            start(
                "distill",
                "--target",
                target,
                "--traffic",
                traffic,
                "--out",
                out,
                *SMALL_FLAGS,
                *trackers,
                "--json",
            )
        )
    )
    assert "chat.jsonl:16" in printed and "chat template refuses" in printed
    for command in (["eval", out / "head"], ["verify", out / "head"], ["diagnose", out / "head"], ["plan"]):
        result = cli(*command, "--target", target, "--traffic", traffic, *SMALL_FLAGS)
        assert result.stdout and "error: " not in result.stderr
        printed += result.output
    assert MARKER not in printed
    files = snapshot(out)
    assert any(path.suffix == ".wandb" for path in files) and any("tfevents" in path.name for path in files)
    assert [path for path, content in files.items() if MARKER.encode() in content] == []


def test_another_librarys_message_is_not_shown(target, traffic, tmp_path, monkeypatch):
    def fail(self, requests):
        raise ValueError(MARKER)

    monkeypatch.setattr(EmbeddedTeacher, "generate", fail)
    result = cli("distill", "--target", target, "--traffic", traffic, "--out", tmp_path)
    assert result.exit_code == 1 and "--debug" in result.stderr and MARKER not in result.output


def test_redaction_comes_before_the_target_and_the_store(target, tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"{at}: write to ann@example.com"}]} for at in range(3)]
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", rows)
    eagle_train.capture(
        target=target, traffic=traffic, out=tmp_path / "run", max_tokens=4, settings={"traffic.redact": True}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    prompts = [tokenizer.decode(row["prompt"]) for row in replies_of(tmp_path / "run")]
    assert len(prompts) == 3 and all("write to" in prompt and "ann@" not in prompt for prompt in prompts)


def test_a_forgotten_conversation_is_erased_and_stays_out(run, target, traffic, tmp_path):
    out, before = shutil.copytree(run, tmp_path / "run"), StoredRun(run)
    # The first sample stored is the one from which the others borrow their prefix.
    first = replies_of(run)[0]["key"]
    (conversation,) = [row.conversation for row in before.index if row.key == first]
    private = before.store.read(first).aux[-1][-1].view(torch.uint8).numpy().tobytes()
    assert any(private in content for content in snapshot(out).values())

    assert "no conversation nobody" in refused("forget", out, "nobody")
    assert cli_json("forget", out, conversation) == {"conversations": 1, "requests": 1}
    assert not any(private in content for content in snapshot(out).values())
    assert not any(bytes.fromhex(first) in content for content in snapshot(out).values())
    assert not (out / "checkpoints").exists()
    after = StoredRun(out)
    for key in set(before.store) - {first}:
        assert torch.cat(after.store.read(key).aux).equal(torch.cat(before.store.read(key).aux))

    assert (
        eagle_train.distill(target=target, traffic=traffic, out=out, settings=SMALL)["data"]["replies"] == 59
    )
    assert conversation not in StoredRun(out).index.names()


def test_from_does_not_bring_a_forgotten_conversation_back(run, tmp_path):
    row = StoredRun(run).index[0]
    eagle_train.capture(from_run=run, out=tmp_path)
    eagle_train.forget(tmp_path, row.conversation)
    assert eagle_train.capture(from_run=run, out=tmp_path)["data"]["replies"] == 59
    assert row.key not in StoredRun(tmp_path).store and row.key in StoredRun(run).store
