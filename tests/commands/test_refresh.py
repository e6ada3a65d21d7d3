"""`refresh`: what it takes, when it stops, and what it promotes."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.recipe.model import RefreshSettings
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.run import trainer
from eagle_train.run.folder import StoredRun
from eagle_train.run.seen import Seen
from eagle_train.stages import export
from eagle_train.stages.refresh.generation import objections
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.traffic import open_traffic
from tests.support import tiny
from tests.support.refreshing import LENIENT, QUICK, copy_of, head_bytes, ledger, logs, refresh, splits
from tests.support.runs import cli, cli_json, codes, refused, replies_of, snapshot, unpacked


@pytest.fixture
def asked(monkeypatch):
    """The requests that reach the target."""
    requests, generate = [], EmbeddedTeacher.generate

    def noting(self, given):
        requests.extend(given := list(given))
        return generate(self, given)

    monkeypatch.setattr(EmbeddedTeacher, "generate", noting)
    return requests


@pytest.fixture(scope="module")
def second(run, tmp_path_factory):
    """The small run after one refresh, to which its own logs were not given. Tests must not change it."""
    folder = tmp_path_factory.mktemp("second")
    flags = [f"--set={key}={value}" for key, value in LENIENT.items()]
    result = cli_json("refresh", copy_of(run, folder), "--traffic", logs(folder, 2, days_ago=3), *flags)
    return SimpleNamespace(run=folder / "run", logs=folder / "logs", result=result)


def test_a_better_head_is_promoted_to_the_same_path(second, run):
    result, head = second.result, second.run / "head"
    assert result["promoted"] and (result["generation"], result["head"]) == (2, str(head))
    assert head_bytes(head) == head_bytes(second.run / "generations/2/head") != head_bytes(run / "head")
    assert head_bytes(second.run / "generations/1/head") == head_bytes(run / "head")
    assert sorted(path.name for path in head.iterdir() if not path.is_symlink()) == [
        "config.json",
        "model.safetensors",
    ]
    assert eagle_train.verify(head, target=StoredRun(run).recipe.target.model)["ok"]


def test_its_figures_are_those_of_eval_on_the_new_held_out_traffic(second, run, tmp_path):
    tested = {
        each.conversation for each in StoredRun(second.run).index if each.split == "test" and each.intake
    }
    rows = [row for row in tiny.conversations(160, seed=2) if row["id"] in tested]
    options = {"from_run": second.run, "traffic": tiny.write_traffic(tmp_path / "test.jsonl", rows)}
    before, after = (
        eagle_train.evaluate(each / "head", **options)["acceptance_length"] for each in (run, second.run)
    )
    assert len(rows) == 32 and (second.result["before"], second.result["after"]) == (before, after)
    assert (
        second.result["old_after"]
        == eagle_train.evaluate(second.run / "head", from_run=run)["acceptance_length"]
    )


def test_the_report_has_each_generation_by_date(second):
    report, page = (
        json.loads((second.run / "report.json").read_text()),
        (second.run / "report.html").read_text(),
    )
    points = report["by_generation_and_date"]
    assert [each["generation"] for each in points] == [1, 1, 2] and points[0]["date"] == points[2][
        "date"
    ] < points[1]["date"]
    assert (
        points[2]["acceptance_length"] == pytest.approx(report["acceptance_length"]) == second.result["after"]
    )
    assert page.count("<circle") == 3 and f'"{second.run}/head"' in report["serve_command"]
    assert not any(word in page for word in ("refund", "<script", "href"))


def test_the_same_logs_again_change_nothing_and_are_not_read(second, tmp_path, asked, monkeypatch):
    run = copy_of(second.run, tmp_path)
    refresh(run, second.logs)
    before = snapshot(run)
    monkeypatch.setattr("eagle_train.stages.refresh.intake.open_traffic", None)
    result = refresh(run, second.logs)
    assert (result["outcome"], result["promoted"], asked) == ("nothing new", False, []) and snapshot(
        run
    ) == before


def test_a_grown_and_rotated_folder_gives_only_what_is_new(second, traffic, tmp_path, asked):
    run, folder = copy_of(second.run, tmp_path), shutil.copytree(second.logs, tmp_path / "logs")
    (folder / "2.jsonl").rename(folder / "2.jsonl.1")
    shutil.copy(traffic, folder)
    assert refresh(run, folder)["outcome"] == "nothing new"
    assert refresh(run, logs(tmp_path, 3, 49))["outcome"] == "too little" and not asked
    earlier = splits(run)
    assert refresh(run, logs(tmp_path, 3, 50), force=True, epochs=1)["conversations"] == 50
    assert sorted(each.conversation for each in asked) == sorted(f"c3-{number}" for number in range(50))
    assert earlier.items() < splits(run).items()


def test_too_little_leaves_a_run_as_distill_made_it(run, tmp_path):
    before = snapshot(folder := copy_of(run, tmp_path))
    assert refresh(folder, logs(tmp_path, 2, 49))["outcome"] == "too little" and snapshot(folder) == before


def test_unchanged_traffic_costs_only_its_held_out_replies(long_run, tmp_path, asked):
    run, folder = copy_of(long_run, tmp_path), logs(tmp_path, 2, 50)
    result = refresh(run, folder)
    assert result["outcome"] == "nothing to gain" and result["before"] > 1.5 and result["after"] is None
    held = {each.key: each.split for each in asked}
    assert sorted(held.values()) == ["test"] * 10 + ["validation"] * 10
    assert len(StoredRun(run).store) == len(StoredRun(long_run).store)
    (folder / "2.jsonl").touch()
    assert refresh(run, folder)["outcome"] == "nothing new"
    assert (
        refresh(run, folder, force=True, epochs=1)["conversations"] == 50
        and held.items() < splits(run).items()
    )


def test_a_head_that_was_made_worse_is_not_promoted(second, tmp_path, monkeypatch):
    def spoiled(run, checkpoint, trained=export.trained_head):
        head = trained(run, checkpoint)
        return replace(head, weights=head.weights | {"fc.weight": head.weights["fc.weight"].flip(1)})

    monkeypatch.setattr(export, "trained_head", spoiled)
    run = copy_of(second.run, tmp_path)
    result = refresh(run, logs(tmp_path, 3), settings=QUICK, force=True)
    assert (
        result["outcome"] == "rejected" and result["after"] < result["before"] and result["generation"] == 2
    )
    assert "not clearly better" in result["reason"] and "On the old traffic it falls" in result["reason"]
    assert head_bytes(run / "head") == head_bytes(second.run / "head")

    # Its traffic is not lost: the next generation continues the same head, and trains on it.
    monkeypatch.undo()
    again = refresh(run, force=True)
    assert (
        again["before"] == result["before"] and again["promoted"] and again["generations"][-1]["parent"] == 2
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"replay_acceptance_length": 1.93}, "old traffic"),
        ({"comparison": {"old_head": {"gain_interval": [0.0, 0.5]}}}, "not clearly better"),
        ({"conversations": 9}, "Only 9"),
        ({"findings": [{"code": "not_lossless", "severity": "error"}]}, "not_lossless"),
    ],
)
def test_each_condition_of_the_gate_holds_by_itself(change, words):
    report = {
        "findings": [{"code": "low_acceptance", "severity": "warning"}],
        "comparison": {"old_head": {"gain_interval": [0.01, 0.5]}},
        "conversations": 10,
        "training": {"old_head": {"replay_test": 2.0}},
        "replay_acceptance_length": 1.95,
    }
    found = objections(report | change, RefreshSettings(), has_rival=True)
    assert [words in each for each in found] == [True] * bool(words)


def chats(count, turns, named, **fields):
    """The latest request of each conversation."""
    for number in range(count):
        texts = [text for turn in range(turns) for text in (f"{number}/{turn} bike", "card")][:-1]
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        yield {"messages": messages, **fields} | ({"session_id": f"s{number}"} if named else {})


@pytest.mark.parametrize(
    ("named", "later"),
    [(False, {}), (True, {"max_tokens": 7}), (False, {"max_tokens": 7})],
    ids=["by history", "by id", "by opening"],
)
def test_a_conversation_that_goes_on_keeps_its_split_even_after_it_left(
    run, tmp_path, monkeypatch, asked, named, later
):
    """With another limit on the reply, every turn has another key."""
    folder, trained, original = copy_of(run, tmp_path), [], trainer.Schedule
    monkeypatch.setattr(
        trainer,
        "Schedule",
        lambda examples, hyper: trained.extend(examples.hex_keys()) or original(examples, hyper),
    )
    for turns, fields, more in [(1, {}, {}), (2, later, {"refresh.max_gb": 1e-9}), (3, later, {})]:
        path = tiny.write_traffic(tmp_path / "today.jsonl", chats(60, turns, named, **fields))
        refresh(folder, path, LENIENT | more, force=True, epochs=1)
    found = {}
    for request in asked:
        found.setdefault(request.messages[0]["content"], set()).add(request.split)
    assert (
        len(found) == 60
        and sorted(map(tuple, found.values()))
        == [("test",)] * 12 + [("train",)] * 36 + [("validation",)] * 12
    )
    assert {each.key for each in asked if each.split == "train"} == set(trained) & {
        each.key for each in asked
    }


def test_what_is_too_old_takes_no_part_in_the_choice(run, target, tmp_path):
    """Too old for the limit on age, or for the run's own --since."""
    logs(tmp_path, 3, 600, days_ago=60)
    given = logs(tmp_path, 2, 60, days_ago=1)
    assert (
        refresh(copy_of(run, tmp_path), given, LENIENT | {"refresh.max_age_days": 7}, limit=100, epochs=1)[
            "conversations"
        ]
        == 60
    )
    eagle_train.distill(
        target=target, traffic=given, since="7d", out=tmp_path / "recent", max_tokens=8, epochs=1
    )
    assert refresh(tmp_path / "recent", given)["outcome"] == "nothing new"


def test_the_limit_passes_the_rest_over(run, tmp_path, asked):
    folder, given = copy_of(run, tmp_path), logs(tmp_path, 2, 300)
    refresh(folder, given, limit=100, epochs=1)
    assert len(asked) == 100 and sum(each.split == "test" for each in asked) == 20
    (given / "2.jsonl").touch()
    assert refresh(folder, given, limit=100)["outcome"] == "nothing new"


@pytest.mark.parametrize(
    ("count", "tested"), [(50, [10]), (400, [32]), (2000, range(70, 130)), (6000, [200])]
)
def test_the_test_split_follows_the_amount_of_new_traffic(run, tmp_path, count, tested):
    """What `distill` would hold out is never trained on, even past the cap."""
    paths, settings = [str(logs(tmp_path, 2, count))], TrafficSettings()
    with open_traffic(paths, TrafficSettings(held_out_cap=9999), hold_out=True) as found:
        held = {each.key for each in found.requests() if each.split != "train"}
    with open_traffic(paths, settings, hold_out=False) as found:
        found.keep_unseen(Seen(StoredRun(run)))
        assert found.summary["splits"]["test"]["conversations"] in tested
        assert held.isdisjoint(each.key for each in found.requests() if each.split == "train")


def test_the_vocabulary_grows_or_keeps_its_size(run, tmp_path):
    eagle_train.distill(from_run=run, out=tmp_path / "small", settings={"head.draft_vocab_size": 60})
    old, given = read_head(tmp_path / "small/head", None), logs(tmp_path, 2)
    heads = {}
    for size in (None, 60):
        folder = shutil.copytree(tmp_path / "small", tmp_path / str(size))
        refresh(folder, given, LENIENT | {"refresh.draft_vocab_size": size})
        heads[size] = read_head(folder / "generations/2/head", None)
    assert set(old.draft_ids.tolist()) < set(heads[None].draft_ids.tolist())
    assert heads[60].config.spec == old.config.spec and not heads[60].draft_ids.equal(old.draft_ids)
    target = load_file(run / "target/model.safetensors")["lm_head.weight"]
    assert torch.allclose(heads[60].weights["lm_head.weight"].float(), target[heads[60].draft_ids], atol=0.02)


@pytest.mark.parametrize("kind", ["dflash", "dspark", "mtp"])
def test_every_kind_is_refreshed_in_its_own_shape(run, mtp_target, traffic, tmp_path, kind):
    data = (
        {"target": mtp_target("glm4_moe"), "traffic": traffic, "max_tokens": 16}
        if kind == "mtp"
        else {"from_run": run}
    )
    eagle_train.distill(
        out=tmp_path / "run",
        epochs=1,
        settings={"head.kind": kind, "head.draft_vocab_size": 100} if kind != "mtp" else {"head.kind": kind},
        **data,
    )
    spec = read_head(tmp_path / "run/head", None).config.spec
    result = refresh(
        tmp_path / "run", logs(tmp_path, 2), LENIENT | {"refresh.draft_vocab_size": spec.draft_vocab_size}
    )
    assert result["promoted"] and not codes(result, "error") and result["after"] > result["before"]
    assert read_head(tmp_path / "run/head", None).config.spec == spec


def test_under_a_disk_cap_the_states_are_streamed(target, traffic, tmp_path):
    settings = {"store.max_gb": 0.0004, "generate.max_tokens": 12}
    eagle_train.distill(target=target, traffic=traffic, out=tmp_path / "run", epochs=1, settings=settings)
    result = refresh(tmp_path / "run", logs(tmp_path, 2, 100), epochs=1)
    data = json.loads((tmp_path / "run/generations/2/report.json").read_text())["data"]
    assert result["after"] > result["before"] and data["streamed"] > 80 and data["stored_bytes"] <= 2e5


def test_any_kept_generation_can_be_restored(second, run, tmp_path):
    folder = copy_of(second.run, tmp_path)
    assert cli_json("refresh", folder, "--restore", 1)["generation"] == 1
    assert head_bytes(folder / "head") == head_bytes(run / "head")
    assert (
        json.loads((folder / "report.json").read_text())["acceptance_length"]
        == ledger(folder)["generations"][0]["after"]
    )
    assert "Choose among 1, 2" in refused("refresh", folder, "--restore", 3)
    result = refresh(folder, force=True, settings=LENIENT | {"refresh.keep_generations": 1})
    assert [(each["kept"], each["parent"]) for each in result["generations"]] == [
        (False, None),
        (True, 1),
        (True, 1),
    ]
    assert (
        result["before"] == second.result["before"]
        and "Generation" in cli("refresh", folder, "--restore", 2).stdout
    )


def test_a_changed_head_is_put_right_and_kept(second, tmp_path):
    run = copy_of(second.run, tmp_path)
    (run / "head/model.safetensors").write_bytes(b"edited")
    assert "is not its current" in cli("push", run / "head", "team/head", "--dry-run").stderr
    refresh(run, second.logs)
    assert head_bytes(run / "head") == head_bytes(second.run / "head")
    assert (run / "replaced/model.safetensors").read_bytes() == b"edited"
    assert (
        f"{second.result['after']:.2f}" in eagle_train.push(run / "head", "team/head", dry_run=True)["card"]
    )


def test_other_commands_take_a_refreshed_run(second, traffic, target, tmp_path):
    assert "has been refreshed" in refused(
        "distill", "--target", target, "--traffic", traffic, "--out", second.run
    )
    anew = eagle_train.train(from_run=second.run, out=tmp_path / "anew", epochs=1)
    assert sum(anew["data"]["requests"].values()) == 220
    eagle_train.distill(from_run=second.run, out=tmp_path / "anew", epochs=1)
    assert refresh(tmp_path / "anew", second.logs)["outcome"] == "nothing new"


def test_what_it_cannot_use_is_refused_and_changes_nothing(run, target, traffic, tmp_path):
    before, given = snapshot(folder := copy_of(run, tmp_path)), ("--traffic", logs(tmp_path, 2))
    narrow = tiny.save_llama(tmp_path / "narrow", hidden_size=32)
    for flags, words in [
        ((), "No traffic"),
        ((*given, "--restore", 1), "trains nothing"),
        ((*given, "--set=generate.max_tokens=5"), "generate.max_tokens = 24"),
        ((*given, "--set=head.kind=dspark"), "the head to continue is"),
        ((*given, "--target", narrow), "hidden_size of 32"),
        (("--traffic", tmp_path / "absent"), "absent"),
    ]:
        assert words in refused("refresh", folder, *flags)
    assert snapshot(folder) == before
    (folder / "features").symlink_to((folder / "features").rename(tmp_path / "elsewhere"))
    assert "is a link" in refused("refresh", folder, "--target", shutil.copytree(target, tmp_path / "new"))
    eagle_train.capture(target=target, traffic=traffic, out=tmp_path / "captured", max_tokens=4)
    assert "no finished head" in refused("refresh", tmp_path / "captured", *given)


def test_a_point_release_answers_the_stored_prompts(second, target, tmp_path):
    run, model = copy_of(second.run, tmp_path), tiny.load(target)
    torch.manual_seed(1)
    with torch.no_grad():
        model.lm_head.weight += 0.1 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(new := shutil.copytree(target, tmp_path / "new"))
    shutil.copy(target / "generation_config.json", new)
    result = refresh(run, target=new)
    assert result["promoted"] and result["old_after"] is None and splits(run) == splits(second.run)
    old, replies = {row["key"]: row for row in replies_of(second.run)}, replies_of(run)
    assert {row["key"]: row["prompt"] for row in replies} == {key: row["prompt"] for key, row in old.items()}
    assert all(row["reply"] == tiny.greedy(model, row["prompt"], 24) for row in replies[::20])
    assert sum(row["reply"] != old[row["key"]]["reply"] for row in replies) > 100
    assert not codes(eagle_train.verify(run / "head", target=new), "error")
    assert (
        refresh(run, second.logs, target=new)["outcome"]
        == refresh(run, second.logs)["outcome"]
        == "nothing new"
    )


def test_new_weights_under_the_old_name_are_noticed(traffic, tmp_path):
    target = tiny.save_llama(tmp_path / "target")
    eagle_train.distill(target=target, traffic=traffic, out=tmp_path / "run", max_tokens=8, epochs=1)
    model = tiny.load(tiny.save_llama(target, seed=1))
    refresh(tmp_path / "run", target=target)
    assert all(row["reply"] == tiny.greedy(model, row["prompt"], 8) for row in replies_of(tmp_path / "run"))


@pytest.mark.parametrize("archive", ["run-1.tar.xz", "run-2.tar.xz"])
def test_a_run_of_an_earlier_release_is_refreshed(tmp_path, archive):
    """The first archive lacks its target, so that run also moves to another of the same shape."""
    earlier, target = splits(run := unpacked(archive, tmp_path)), None
    if not (tmp_path / "target").exists():
        config = json.loads((run / "target/config.json").read_text())
        target = tiny.save_llama(tmp_path / "new", **{key: config[key] for key in (*tiny.COMMON, "head_dim")})
    result = refresh(run, logs(tmp_path, 2, 300), target=target)
    assert result["promoted"] and earlier.items() < splits(run).items()
    assert json.loads((run / "run.json").read_text())["version"] == 3
