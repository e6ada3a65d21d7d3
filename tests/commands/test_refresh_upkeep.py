"""A refreshed run over time: kills, damage, old traffic that leaves, and `forget`."""

import os
import shutil
import sys
from functools import partial

import pytest
import torch

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.files import switch_files
from eagle_train.run.folder import StoredRun
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.training.loop import Trainer
from tests.support import tiny
from tests.support.refreshing import LENIENT, copy_of, head_bytes, ledger, logs, refresh, splits
from tests.support.runs import codes, finish, lines, refused, replies_of, shard_bytes, shards, start
from tests.support.stores import copies_in, zero_second_half

TINY = LENIENT | {"train.epochs": 2}
STRIDE = 5
"""Every moment is checked, and one in so many is resumed."""


def moments(monkeypatch, folder, work):
    """Copies of the folder as SIGKILL would leave it, before each change of a name in it."""
    copies, copying = [], []

    def noting(call):
        def change(*arguments, **keywords):
            if not copying:
                copying.append(folder.with_name(f"{folder.name}-{len(copies)}"))
                copies.append(shutil.copytree(folder, copying[0], symlinks=True))
                copying.clear()
            return call(*arguments, **keywords)

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        work()
    return copies


def test_a_folder_holds_one_whole_set_of_files_at_every_moment(tmp_path, monkeypatch):
    def filled(text):
        (folder := tmp_path / text).mkdir()
        for file in "ab":
            (folder / file).write_text(text)
        return folder

    def held(folder):
        return "".join((folder / file).read_text() for file in "ab")

    head, second, third = map(filled, "123")
    killed = moments(monkeypatch, head, lambda: switch_files(head, second))
    assert set(map(held, killed)) == {"11", "22"}
    for each in killed:
        assert set(map(held, moments(monkeypatch, each, partial(switch_files, each, third)))) <= {
            "11",
            "22",
            "33",
        }
        assert held(each) == "33" and sorted(
            path.name for path in each.iterdir() if not path.is_symlink()
        ) == ["a", "b"]


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    """One uninterrupted refresh. Tests must not change it."""
    folder = tmp_path_factory.mktemp("whole")
    assert refresh(copy_of(run, folder), logs(folder, 2, 100, days_ago=10), TINY)["promoted"]
    return folder


def assert_as_uninterrupted(run, whole):
    assert splits(run) == splits(whole / "run") and len(ledger(run)["generations"]) == 2
    assert head_bytes(run / "head") == head_bytes(whole / "run/head")


def test_after_a_kill_at_any_change_the_head_is_whole_and_the_same_command_goes_on(
    run, whole, tmp_path, monkeypatch
):
    folder, heads = copy_of(run, tmp_path), [head_bytes(each / "head") for each in (run, whole / "run")]
    killed = moments(monkeypatch, folder, lambda: refresh(folder, whole / "logs", TINY))
    assert {heads.index(head_bytes(each / "head")) for each in killed} == {0, 1}
    for each in killed[::-STRIDE]:
        refresh(each, whole / "logs", TINY)
        assert_as_uninterrupted(each, whole)


@pytest.mark.parametrize("answered", [25, 70], ids=["held out", "for training"])
def test_a_stop_among_the_replies_asks_for_none_twice(run, whole, tmp_path, monkeypatch, answered):
    folder, generate, keys = copy_of(run, tmp_path), EmbeddedTeacher.generate, []

    def stopping(self, requests):
        for result in generate(self, requests):
            yield result
            keys.extend([result.key] * hasattr(result, "aux"))
            if hasattr(result, "aux") and len(keys) == answered:
                raise KeyboardInterrupt

    monkeypatch.setattr(EmbeddedTeacher, "generate", stopping)
    with pytest.raises(KeyboardInterrupt):
        refresh(folder, whole / "logs", TINY)
    assert refresh(folder, whole / "logs", TINY)["promoted"]
    assert len(keys) == len(set(keys)) == 100 and splits(folder) == splits(whole / "run")


def stopped_in_training(run, whole, tmp_path, monkeypatch):
    def stopping(self, step, validation, save=Trainer._save):
        save(self, step, validation)
        if step == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save", stopping)
        refresh(copy_of(run, tmp_path), whole / "logs", TINY | {"compute.save_every": 3})
    return tmp_path / "run"


def test_training_goes_on_from_its_checkpoint_though_the_folder_moved_and_a_shard_is_damaged(
    run, whole, tmp_path, monkeypatch, caplog
):
    folder = stopped_in_training(run, whole, tmp_path, monkeypatch).rename(tmp_path / "moved")
    zero_second_half(shards(folder)[0])
    with caplog.at_level("INFO"):
        result = refresh(folder, whole / "logs", TINY)
    assert result["promoted"] and "goes on after step 6" in caplog.text and "is damaged" in caplog.text
    assert result["after"] == pytest.approx(ledger(whole / "run")["generations"][1]["after"], abs=0.03)


def test_other_settings_begin_that_generation_again(run, whole, tmp_path, monkeypatch, caplog):
    folder = stopped_in_training(run, whole, tmp_path, monkeypatch)
    refresh(folder, whole / "logs", TINY | {"train.batch_tokens": 9999})
    assert "starts again" in caplog.text and len(lines(folder / "generations/2/metrics.jsonl")) == 1


def test_a_move_to_a_new_target_survives_kills(whole, tmp_path, monkeypatch):
    run = whole / "run"
    folder, new = copy_of(run, tmp_path), tiny.save_llama(tmp_path / "new", seed=1)
    killed = moments(monkeypatch, folder, lambda: refresh(folder, target=new, epochs=1))
    moving = [each for each in killed if (each / "new-target-ready").exists()]
    assert "new target" in refused("eval", run / "head", "--from", moving[0])
    for each in [killed[killed.index(moving[0]) - 3], *moving[::-STRIDE]]:
        assert head_bytes(each / "head") == head_bytes(run / "head")
        refresh(each, target=new, epochs=1)
        assert replies_of(each) == replies_of(folder) and len(StoredRun(each).store) == 160
        assert head_bytes(each / "generations/3/head") == head_bytes(folder / "generations/3/head")


def test_an_outside_launchers_ranks_train_the_generation(run, whole, tmp_path):
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    flags = [f"--set={key}={value}" for key, value in TINY.items()]
    finish(start("refresh", copy_of(run, tmp_path), "--traffic", whole / "logs", *flags, launcher=launcher))
    ours, theirs = (lines(each / "run/generations/2/metrics.jsonl") for each in (tmp_path, whole))
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in theirs], rel=1e-3)


def intakes(run):
    return StoredRun(run).index.count(lambda kind: kind.intake)


@pytest.mark.parametrize(("days", "left"), [(10, {0: 60, 1: 100}), (9, {0: 60})])
def test_old_traffic_leaves_by_age_and_does_not_come_back(whole, tmp_path, days, left):
    """The first traffic has no dates, so it is as old as the run."""
    run = copy_of(whole / "run", tmp_path)
    refresh(run, whole / "logs", {"refresh.max_age_days": days})
    stored = StoredRun(run)
    assert intakes(run) == left and len(stored.store) == len(stored.journal) == sum(left.values())
    assert refresh(run, whole / "logs")["outcome"] == "nothing new"
    assert (
        refresh(run, logs(tmp_path, 3, days_ago=days + 1), {"refresh.max_age_days": days})["outcome"]
        == "nothing new"
    )


@pytest.mark.parametrize(("share", "left"), [(1.0, {0: 60, 1: 100}), (0.9, {1: 100})])
def test_the_oldest_traffic_leaves_under_a_disk_cap(whole, tmp_path, share, left):
    run = copy_of(whole / "run", tmp_path)
    cap = share * StoredRun(run).store.size() + 1
    refresh(run, whole / "logs", {"refresh.max_gb": cap / 1e9})
    assert intakes(run) == left and shard_bytes(run) <= cap


def test_a_gate_without_old_traffic_says_so(whole, tmp_path):
    result = refresh(copy_of(whole / "run", tmp_path), logs(tmp_path, 3, 60), TINY | {"refresh.max_gb": 1e-9})
    assert result["old_after"] is None and "not_run" in codes(result, "warning")


def one(run, intake, split):
    return next(each for each in StoredRun(run).index if (each.intake, each.split) == (intake, split))


def forget(run, request):
    """Its last state is searched for in every file."""
    state = StoredRun(run).store.read(request.key).final[-1].view(torch.uint8).numpy().tobytes()
    assert copies_in(run, state) and eagle_train.forget(run, request.conversation)["requests"] == 1
    assert not copies_in(run, state) and request.key not in StoredRun(run).journal


def test_forgetting_takes_away_the_generations_that_learned_it(run, whole, tmp_path):
    folder = copy_of(whole / "run", tmp_path)
    forget(folder, request := one(folder, 1, "train"))
    assert head_bytes(folder / "head") == head_bytes(run / "head") and not (folder / "generations/2").exists()
    assert head_bytes(folder / "earlier/1/head") == head_bytes(whole / "run/head")
    assert "has kept no generation 2" in refused("refresh", folder, "--restore", 2)
    result = refresh(folder, whole / "logs", TINY)
    assert (result["generation"], result["generations"][2]["parent"]) == (3, 1) and request.key not in splits(
        folder
    )


def test_forgetting_what_the_first_head_learned_makes_the_next_refresh_start_anew(whole, traffic, tmp_path):
    folder = copy_of(whole / "run", tmp_path)
    forget(folder, request := one(folder, 0, "train"))
    assert not (folder / "head").exists() and not [*folder.glob("generations/*/*")]
    result = refresh(folder, traffic, LENIENT | {"refresh.draft_vocab_size": 64})
    assert len(read_head(folder / "head", None).draft_ids) == 64
    assert result["promoted"] and result["before"] is None and result["generations"][2]["parent"] is None
    assert len(splits(folder)) == 159 and request.key not in splits(folder)


def test_forgetting_a_held_out_conversation_keeps_the_heads(whole, tmp_path):
    folder = copy_of(whole / "run", tmp_path)
    forget(folder, one(folder, 1, "test"))
    assert head_bytes(folder / "head") == head_bytes(whole / "run/head")


def test_forgetting_reaches_the_heads_of_traffic_that_has_left(whole, tmp_path):
    folder = copy_of(whole / "run", tmp_path)
    name = one(folder, 1, "train").conversation
    refresh(folder, whole / "logs", {"refresh.max_age_days": 5})
    assert "no conversation" in refused("forget", folder, "c9-1")
    assert eagle_train.forget(folder, name)["conversations"] == 1
    (row,) = (row for row in tiny.conversations(100, seed=2) if row["id"] == name)
    later = [{"role": "assistant", "content": "bike"}, {"role": "user", "content": "card"}]
    continued = tiny.write_traffic(tmp_path / "later.jsonl", [{"messages": row["messages"] + later}])
    assert refresh(folder, continued)["conversations"] == 0
    assert [each["status"] for each in ledger(folder)["generations"]] == ["promoted", "forgotten"]


def test_forgetting_erases_a_generation_in_training(run, whole, tmp_path, monkeypatch):
    folder = stopped_in_training(run, whole, tmp_path, monkeypatch)
    forget(folder, one(folder, 1, "train"))
    assert (
        not (folder / "generations/2").exists()
        and refresh(folder, whole / "logs", TINY)["conversations"] == 0
    )


@pytest.mark.parametrize("name", ["generations.json", "seen.npz"])
def test_a_damaged_record_is_named(whole, tmp_path, name):
    (copy_of(whole / "run", tmp_path) / name).write_text("{")
    assert name in refused("refresh", tmp_path / "run", "--traffic", whole / "logs")
