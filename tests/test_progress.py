"""A long silence is broken by what is being waited for."""

import logging
import os
import sys
import threading
import time

import pytest
from rich.console import Console

import eagle_train
from eagle_train import progress
from eagle_train.progress import child_speaks, log, track, waiting
from tests.support import tiny

SILENCE = 0.3


@pytest.fixture
def said(monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", SILENCE)
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.delenv("RANK", raising=False)
    level = log.level
    log.setLevel(logging.INFO)
    log.info("Begun.")
    lines.clear()
    yield lines
    log.setLevel(level)


def until(lines, count=1):
    deadline = time.monotonic() + 20
    while len(lines) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_innermost_wait_is_named_once_for_each_silence_and_not_after_it_ends(said):
    started = time.monotonic()
    with waiting("the outer thing"):
        with waiting(lambda: f"thing {len(said)}"):
            until(said, 2)
        assert time.monotonic() - started > 1.9 * SILENCE
        until(said, 3)
    time.sleep(2 * SILENCE)
    names = ["thing 0", "thing 1", "the outer thing"]
    assert [line.split(" (")[0] for line in said] == [f"Waiting for {name}" for name in names]


def test_messages_and_a_moving_bar_are_not_silence(said, monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", 1)
    with (tmp_path / "screen").open("w") as screen, waiting("anything"):
        monkeypatch.setattr(progress, "console", Console(file=screen, force_terminal=True))
        for _ in range(30):
            log.info("Busy.")
            time.sleep(0.05)
        with track("Training", 30, "steps") as advance:
            for _ in range(30):
                advance(1)
                time.sleep(0.05)
    assert set(said) == {"Busy."}


def test_a_stalled_bar_names_itself_unless_other_threads_know_better(said):
    over = threading.Event()

    def wait(what):
        with waiting(what):
            over.wait()

    with waiting("the command"), track("Training", 2000, "steps", done=1200) as advance:
        advance(1)
        until(said)
        for what in ("a server", "a server", "a disk"):
            threading.Thread(target=wait, args=(what,), daemon=True).start()
        until(said, 3)
        over.set()
    assert said[0].startswith("Waiting for progress in training, at 1,201/2,000 steps (0:00:0")
    assert said[2].startswith("Waiting for a server, and for a disk (")


def test_a_rank_above_0_is_heard_only_about_what_rank_0_cannot_know(said, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    log.setLevel(logging.ERROR)
    with track("Training", 10, "steps"), waiting("rank 0"):
        time.sleep(2 * SILENCE)
        started = time.monotonic()
        with waiting("a server", any_rank=True):
            until(said)
    assert time.monotonic() - started >= SILENCE
    assert [line.split(" (")[0] for line in said] == ["Rank 3 is waiting for a server"]


def test_a_parent_is_quiet_while_its_child_speaks(said):
    with waiting("the command"):
        with child_speaks():
            time.sleep(3 * SILENCE)
        assert not said
        until(said)


def heard(said, start):
    return any(line.startswith(f"Waiting for {start}") for line in said)


def test_a_command_names_itself_where_nothing_within_it_does(said, monkeypatch):
    monkeypatch.setattr("eagle_train.commands.recipes.built_in", lambda: until(said) or {})
    eagle_train.recipes()
    assert heard(said, "`recipes` to finish")


def test_traffic_that_is_slow_to_come_is_named(said, monkeypatch, tmp_path):
    rows, (read, write) = tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(3)), os.pipe()

    def feed():
        deadline = time.monotonic() + 20
        while not heard(said, "the traffic to be read") and time.monotonic() < deadline:
            time.sleep(0.01)
        os.write(write, rows.read_bytes())
        os.close(write)

    with os.fdopen(read) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        threading.Thread(target=feed).start()
        eagle_train.ingest("-", out=tmp_path / "out.jsonl")
    assert heard(said, "the traffic to be read")


def test_a_launched_server_that_is_slow_to_start_is_named(said, target, tmp_path):
    traffic = tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(3))
    command = [sys.executable, "-c", "import time; time.sleep(2)"]
    settings = {"server.launch": True, "server.command": command}
    with pytest.raises(eagle_train.EagleTrainError, match="while starting"):
        eagle_train.capture(target=target, traffic=traffic, out=tmp_path / "run", settings=settings)
    assert heard(said, f"vLLM to start; its log is {tmp_path}/run/vllm.log")
