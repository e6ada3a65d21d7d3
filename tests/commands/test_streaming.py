"""Training under a disk cap, in 8 bits, and on a disk that fills."""

import errno
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import eagle_train
from eagle_train.errors import EagleTrainError
from eagle_train.run.folder import StoredRun
from eagle_train.store import shards
from eagle_train.teacher.served import http
from tests.support import tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import (
    GENTLE,
    GENTLE_FLAGS,
    assert_similar_training,
    cli,
    finish,
    last_checkpoint,
    lines,
    refused,
    replies_of,
    shard_bytes,
    start,
    wait_until,
    watching,
)


@pytest.fixture(scope="module")
def run(target, traffic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gentle")
    eagle_train.distill(target=target, traffic=traffic, out=folder, settings=GENTLE)
    return folder


def fifth_of(run):
    return StoredRun(run).store.size() / 5e9


@pytest.fixture
def mocks(target, tmp_path):
    (tmp_path / "states").mkdir()
    with (
        serving(Mock(target, tmp_path / "states")) as first,
        serving(Mock(target, tmp_path / "states")) as second,
    ):
        yield first, second


def test_streaming_equals_the_stored_run(run, target, traffic, tmp_path):
    cap = fifth_of(run)
    with watching(tmp_path / "features") as sizes:
        report = eagle_train.distill(
            target=target, traffic=traffic, out=tmp_path, settings=GENTLE | {"store.max_gb": cap}
        )
    assert 0 < max(sizes) <= cap * 1e9 / 2 and report["data"]["streamed"] + report["data"]["captured"] == 60
    assert_similar_training(tmp_path, run)
    kept = StoredRun(tmp_path)
    assert any(row.key in kept.store for row in kept.index if row.split != "train")
    assert len({(row.split == "train", row.key in kept.store) for row in kept.index}) < 4
    assert eagle_train.evaluate(tmp_path / "head", from_run=tmp_path)["rounds"] == report["rounds"]


def test_at_the_defaults_streaming_gives_the_head_of_a_stored_run_on_the_same_states(run, tmp_path):
    """Both take their states from a prefill, so nothing is rounded apart, and no default need be softened."""
    options = {
        "from_run": shutil.copytree(run, tmp_path / "replies", ignore=shutil.ignore_patterns("features"))
    }
    defaults = dict.fromkeys(key for key in GENTLE if key.startswith("train."))
    for name, cap in ("stored", None), ("streamed", fifth_of(run)):
        result = eagle_train.train(
            out=tmp_path / name, settings=defaults | {"store.max_gb": cap}, epochs=4, **options
        )
    assert result["data"]["streamed"] > 40
    assert_similar_training(tmp_path / "streamed", tmp_path / "stored")


def test_streamed_states_give_the_same_fitted_start(run, tmp_path):
    for name, cap in ("stored", None), ("streamed", fifth_of(run)):
        settings = {"train.fitted_start": True, "store.max_gb": cap}
        eagle_train.train(from_run=run, out=tmp_path / name, epochs=0, settings=settings)
    stored, streamed, unfitted = (
        load_file(folder / "start/model.safetensors")["fc.weight"].float()
        for folder in (tmp_path / "stored", tmp_path / "streamed", run)
    )
    assert (streamed - stored).norm() < 0.01 * stored.norm() < (unfitted - stored).norm()


def test_two_ranks_stream_from_two_servers_and_resume(run, mocks, tmp_path):
    out, cap = tmp_path / "run", 2 * fifth_of(run)
    command = ["train", "--from", run, "--out", out, f"--set=store.max_gb={cap}"]
    command += [word for mock in mocks for word in ("--server", mock.url)]
    with watching(out / "features", tmp_path / "states") as sizes:
        process = start(*command, "--nproc", 2)
        wait_until(lambda: len(lines(out / "metrics.jsonl")) >= 4, process)
        process.send_signal(signal.SIGTERM)
        finish(process, 1)
        assert not (out / "head").exists() and all(len(mock.prompts) > 6 for mock in mocks)
        assert cli(*command).exit_code == 0
    assert max(sizes) <= cap * 1e9 and not list((tmp_path / "states").iterdir())
    assert_similar_training(out, run)


def test_a_sample_that_cannot_be_captured_again_is_left_out_and_many_stop_the_run(
    run, mocks, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.002)
    mock = mocks[0]
    options = {
        "from_run": run,
        "server": mock.url,
        "epochs": 1,
        "settings": {"store.max_gb": 2 * fifth_of(run)},
    }
    eagle_train.capture(out=tmp_path / "one", **options)
    one = StoredRun(shutil.copytree(tmp_path / "one", tmp_path / "many"))
    streamed = (
        one.journal.read(row.key) for row in one.index if row.split == "train" and row.key not in one.store
    )
    bad = mock.tokenizer.decode(max(streamed, key=lambda sample: len(sample.reply)).prompt)

    mock.fault = lambda text, attempt: "nan" if text.startswith(bad) else None
    eagle_train.train(out=tmp_path / "one", **options)
    assert "left out of its batch (1 so far)" in caplog.text
    mock.fault = lambda text, attempt: "nan" if "u 0/" in text else None
    with pytest.raises(EagleTrainError, match="samples could not be captured again"):
        eagle_train.train(out=tmp_path / "many", **options)


def test_a_cap_that_cannot_hold_is_refused(run, target, traffic, mocks, tmp_path):
    command = "distill", "--target", target, "--traffic", traffic, *GENTLE_FLAGS
    assert "Make store.max_gb at least" in refused(
        *command, "--out", tmp_path / "a", "--server", mocks[0].url, "--set=store.max_gb=0.00002"
    )
    assert "over half of store.max_gb" in refused(
        *command, "--out", shutil.copytree(run, tmp_path / "b"), f"--set=store.max_gb={fifth_of(run)}"
    )


def test_eight_bit_states_train_alike_stored_and_streamed(run, target, traffic, tmp_path):
    settings = GENTLE | {"store.dtype": "int8"}
    stored = eagle_train.train(target=target, traffic=traffic, out=tmp_path / "stored", settings=settings)[
        "data"
    ]
    eagle_train.train(
        from_run=run, out=tmp_path / "streamed", settings=settings | {"store.max_gb": fifth_of(run)}
    )
    assert stored["stored_bytes"] < 0.7 * StoredRun(run).store.size()
    assert_similar_training(tmp_path / "streamed", tmp_path / "stored")
    ours, exact = (lines(folder / "metrics.jsonl")[-1]["loss"] for folder in (tmp_path / "stored", run))
    assert ours == pytest.approx(exact, rel=0.01) and ours != exact
    eagle_train.capture(
        from_run=tmp_path / "stored", out=tmp_path / "again", settings={"store.dtype": "bfloat16"}
    )
    again, first = StoredRun(tmp_path / "again").store, StoredRun(run).store
    key = next(iter(first))
    torch.testing.assert_close(
        torch.cat(again.read(key).aux), torch.cat(first.read(key).aux), rtol=2**-7, atol=1e-4
    )


def test_a_full_disk_loses_nothing(run, target, traffic, tmp_path, monkeypatch):
    append, calls = shards.Shards.append, []

    def filling(self, tensors):
        if len(calls) == 20:
            append(self, {"aux": tensors["aux"][:1]})
            raise OSError(errno.ENOSPC, "No space left on device")
        calls.append(tensors)
        return append(self, tensors)

    command = "train", "--target", target, "--traffic", traffic, "--out", tmp_path, *GENTLE_FLAGS
    with monkeypatch.context() as patch:
        patch.setattr(shards.Shards, "append", filling)
        result = cli(*command)
    assert result.exit_code == 1 and "No space left" in result.stderr
    assert (len(StoredRun(tmp_path).store), len(StoredRun(tmp_path).journal)) == (20, 21)
    assert cli(*command).exit_code == 0 and len(replies_of(tmp_path)) == 60
    assert shard_bytes(tmp_path) == shard_bytes(run)
    assert_similar_training(tmp_path, run)


THINKING = (
    "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% set seen = namespace(it=false) %}"
    "{% for m in messages %}{% if m is sameas last %}{% set seen.it = true %}{% endif %}<|start|>{{ m.role[0] }} "
    "{% if seen.it and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a <think>{% endif %}"
)
"""As in thinking models: reasoning is kept since the last user message, and dropped before it."""


def test_a_history_that_the_template_rewrites_is_stored_and_trained_as_a_tree(target, tmp_path):
    thinker = shutil.copytree(target, tmp_path / "target")
    (thinker / "chat_template.jinja").write_text(THINKING)
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}

    def exchange(text):
        return [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning_content": "hm", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "assistant", "reasoning_content": "so", "content": "done"},
        ]

    tools = [{"type": "function", "function": {"name": "f"}}]
    rows = [{"tools": tools, "messages": exchange(f"{at} a") + exchange(f"{at} b")} for at in range(6)]
    traffic, tree = tiny.write_traffic(tmp_path / "chat.jsonl", rows), tmp_path / "tree"
    eagle_train.train(target=thinker, traffic=traffic, out=tree, max_tokens=8, epochs=1)
    eagle_train.train(from_run=tree, out=tmp_path / "apart", settings={"compute.micro_batch_tokens": 1})

    replies = replies_of(tree)
    texts = map(
        tiny.transformers.AutoTokenizer.from_pretrained(thinker).decode, (row["prompt"] for row in replies)
    )
    assert sorted(text.count("</think>") for text in texts if "u 0 a" in text and "tools [" in text) == [
        0,
        0,
        1,
        1,
    ]
    fed = [(row["prompt"] + row["reply"])[:-1] for row in replies]
    store = StoredRun(tree).store
    distinct = {tuple(tokens[:end]) for tokens in fed for end in range(1, len(tokens) + 1)}
    assert (
        sum(r.length - 1 - r.shared for r in map(store.record, store))
        == len(distinct)
        < sum(map(len, fed)) / 2
    )
    torch.testing.assert_close(
        last_checkpoint(tree), last_checkpoint(tmp_path / "apart"), atol=2e-4, rtol=1e-3
    )


def test_beside_a_plain_server_the_target_here_takes_one_batch_at_a_time(run, target, tmp_path):
    with serving(Mock(target)) as plain:
        eagle_train.train(
            from_run=run, out=tmp_path, server=plain.url, settings={"store.max_gb": fifth_of(run)}
        )
    assert_similar_training(tmp_path, run)


def test_a_server_that_dies_while_streaming_ends_the_run_which_then_resumes(
    run, mocks, tmp_path, monkeypatch
):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.002)
    (dying, other), options = (
        mocks,
        {"from_run": run, "out": tmp_path / "run", "settings": {"store.max_gb": 2 * fifth_of(run)}},
    )
    dying.fault = lambda text, attempt: (
        dying.stop() and None if lines(tmp_path / "run/metrics.jsonl") else None
    )
    with pytest.raises(EagleTrainError, match="stopped answering"):
        eagle_train.train(
            server=dying.url, **options | {"settings": options["settings"] | {"server.timeout": 3}}
        )
    assert lines(tmp_path / "run/metrics.jsonl")
    eagle_train.train(server=other.url, **options)
    assert_similar_training(tmp_path / "run", run)


def test_a_lone_server_that_comes_back_while_streaming_is_waited_for(run, target, mocks, tmp_path, caplog):
    dying, out = mocks[0], tmp_path / "run"
    dying.fault = lambda text, attempt: (
        (dying.stop() and None) or "cut" if lines(out / "metrics.jsonl") else None
    )
    options = {"from_run": run, "server": dying.url, "settings": {"store.max_gb": 2 * fifth_of(run)}}
    with ThreadPoolExecutor() as threads:
        training = threads.submit(eagle_train.train, out=out, **options)
        while f"{dying.url} is set aside" not in caplog.text:
            assert not training.done(), training.result()
            time.sleep(0.1)
        with serving(Mock(target, tmp_path / "states"), dying.port) as again:
            training.result()
    assert (
        len(again.prompts) > 6 and "left out" not in caplog.text and not list((tmp_path / "states").iterdir())
    )
    assert_similar_training(out, run)
