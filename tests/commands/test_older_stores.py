"""Journals and feature stores of version 1 open whole, and are upgraded in place.

`run-2-sessions.tar.xz` is of the last release that wrote them. It has captured conversations of three turns in 8 bits,
in small shards, and has then forgotten the one that first stored their system prompt.
"""

import json
import os
from contextlib import suppress
from itertools import count

import pytest
import torch
from safetensors import safe_open

import eagle_train
from eagle_train.run.folder import StoredRun
from eagle_train.store.raw import RawFile
from tests.support.runs import lines, replies_of, shards, snapshot, unpacked
from tests.support.stores import copies_in, zero_second_half

ARCHIVES = ["run-1.tar.xz", "run-2.tar.xz", "run-2-sessions.tar.xz"]


def as_released(run):
    """Its requests, replies and states, read as the format's description says, with none of our code."""
    records, states = {}, {}
    for path in run.glob("features/*.safetensors"):
        with safe_open(path, "pt") as file:
            for record in json.loads(file.metadata()["records"]):
                states[record["key"]] = {
                    n: file.get_tensor(f"{record['key']}.{n}").clone() for n in record["fields"]
                }
                records[record["key"]] = record
    by_content = {record["content"]: record for record in records.values()}

    def aux(record):
        own = states[record["key"]]["aux"].bfloat16()
        if (scale := states[record["key"]].get("aux_scale")) is not None:
            own = own * scale.repeat_interleave(own.shape[1] // scale.shape[1], 1)
        return (
            torch.cat([aux(by_content[record["parent"]])[: record["shared"]], own])
            if record["parent"]
            else own
        )

    whole = {key: states[key] | {"aux": aux(record)} for key, record in records.items()}
    return json.loads((run / "index.json").read_text())["rows"], lines(run / "replies.jsonl"), whole


def assert_whole(folder, released):
    (rows, replies, states), run = released, StoredRun(folder)
    assert [{name: vars(ours)[name] for name in rows[0]} for ours in run.index] == rows
    for ours, theirs in zip(replies_of(folder), replies, strict=True):
        assert all(ours[name] == theirs[name] for name in ("key", "prompt", "reply", "cut"))
    assert set(run.store) == set(states)
    for key, theirs in states.items():
        ours = vars(read := run.store.read(key)) | {"aux": torch.cat(read.aux)}
        assert all(
            ours[name].equal(theirs[name].to(ours[name].dtype)) for name in theirs.keys() - {"aux_scale"}
        )


@pytest.fixture
def sessions(tmp_path):
    return unpacked("run-2-sessions.tar.xz", tmp_path)


def resumed(run, cap=None):
    options = {"target": run.parent / "target", "traffic": run.parent / "traffic.jsonl", "max_tokens": 6}
    return eagle_train.capture(out=run, settings={"store.dtype": "int8", "store.max_gb": cap}, **options)[
        "data"
    ]


@pytest.mark.parametrize("archive", ARCHIVES)
def test_it_opens_whole_and_is_lent_without_a_change(archive, tmp_path):
    released, before = as_released(old := unpacked(archive, tmp_path)), snapshot(old)
    assert_whole(old, released)
    eagle_train.capture(from_run=old, out=tmp_path / "new")
    assert_whole(tmp_path / "new", released)
    assert snapshot(old) == before and {path.stat().st_nlink for path in shards(tmp_path / "new")} == {2}


@pytest.mark.parametrize("archive", ARCHIVES)
def test_it_is_upgraded_without_copying_its_states(archive, tmp_path):
    released = as_released(old := unpacked(archive, tmp_path))
    files = {path.stat().st_ino for path in old.glob("features/*.safetensors")}
    StoredRun(old).upgrade()
    assert_whole(old, released)
    assert {path.stat().st_ino for path in shards(old)} == files and not (old / "replies.jsonl").exists()
    assert json.loads((old / "run.json").read_text())["version"] == 2


def test_an_upgrade_that_is_killed_at_any_point_loses_nothing(tmp_path, monkeypatch):
    def dying(step, left):
        return lambda *given, **more: (next(left), step(*given, **more))[1]

    for allowed in count():
        released = as_released(old := unpacked("run-2-sessions.tar.xz", tmp_path / str(allowed)))
        run, left = StoredRun(old), iter(range(allowed))
        assert len(run.store) == len(run.journal) == 21
        with monkeypatch.context() as patch, suppress(StopIteration, RuntimeError):
            for owner, name in (os, "replace"), (os, "rename"), (RawFile, "write"):
                patch.setattr(owner, name, dying(getattr(owner, name), left))
            run.upgrade()
            break
        assert_whole(old, released)
        StoredRun(old).upgrade()
        assert_whole(old, released)
        assert not list(old.glob("features/*.safetensors"))
    assert allowed > 50


@pytest.mark.parametrize("upgraded", [False, True], ids=["before the upgrade", "after it"])
def test_its_zeroed_shard_is_named_and_captured_again(sessions, caplog, upgraded):
    _, _, states = as_released(sessions)
    if upgraded:
        resumed(sessions)
    damaged = max(
        [*sessions.glob("features/*.safetensors"), *shards(sessions)], key=lambda path: path.stat().st_size
    )
    zero_second_half(damaged)
    assert resumed(sessions)["captured"] == 21 and f"{damaged} is damaged" in caplog.text
    store = StoredRun(sessions).store
    for key, theirs in states.items():
        assert (torch.cat(store.read(key).aux) - theirs["aux"]).float().norm() < 0.01 * theirs[
            "aux"
        ].float().norm()
    caplog.clear()
    assert resumed(sessions)["captured"] == 21 and "damaged" not in caplog.text


def test_forgetting_in_it_erases_the_tokens_that_its_files_held_whole(sessions):
    rows, replies, states = as_released(sessions)
    gone = {row["key"] for row in rows if row["conversation"] == "talk-0"}
    private = [states[key][name].numpy().tobytes() for key in gone for name in ("tokens", "log_norm")]
    assert all(copies_in(sessions, data) for data in private)
    assert eagle_train.forget(sessions, "talk-0") == {"conversations": 1, "requests": 3}
    assert not any(copies_in(sessions, data) for data in private)
    kept = ([row for row in each if row["key"] not in gone] for each in (rows, replies))
    assert_whole(sessions, (*kept, {key: value for key, value in states.items() if key not in gone}))


def test_its_full_store_is_not_refused_under_the_cap_that_it_had(sessions):
    cap = 2 * sum(path.stat().st_size for path in sessions.glob("features/*.safetensors")) / 1e9
    state = json.loads((sessions / "run.json").read_text())
    state["recipe"]["store"]["max_gb"] = cap
    (sessions / "run.json").write_text(json.dumps(state))
    assert [resumed(sessions, cap)["captured"] for _ in range(2)] == [21, 21]
