"""`plan` for a cluster that is not this machine."""

import json
import re
import shutil
from collections import namedtuple

import pytest

import eagle_train
from eagle_train.cli import planning
from eagle_train.recipe.gpus import GIB
from tests.support import tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import cli, cli_json, codes, refused

TWO_NODES = {"gpu": "H200", "nproc": 8, "nodes": 2}


@pytest.fixture
def plan(families):
    def made(recipe="kimi-k2.5", config="Kimi-K2.5", **options):
        return eagle_train.plan(recipe, target=families / "targets" / config, **TWO_NODES | options)

    return made


def stage(result, name):
    return next(each for each in result["stages"] if each["name"] == name)


def test_kimi_fits_two_nodes_whatever_this_machine_has(families, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(1))
    command = "plan", "kimi-k2.7-code", "--target", families / "targets/Kimi-K2.7-Code-NVFP4"
    flags = "--gpu", "H200", "--nproc", 8, "--nodes", 2
    result, text = cli_json(*command, *flags), cli(*command, *flags).stdout
    assert (
        result["fits"] is True and "does_not_fit" not in codes(result) and result["estimates"]["ranks"] == 16
    )
    for end in "low", "high":
        assert result["gpu_hours"][end] == pytest.approx(
            sum(16 * each["hours"][end] for each in result["stages"])
        )
    assert 0 < result["gpu_hours"]["low"] < result["gpu_hours"]["high"]
    assert all(part in text for part in ("GPU-hours", "Network", "Disk", "There are 100,000 requests"))


def test_a_limit_counts_conversations_of_the_scaled_traffic(target, tmp_path):
    log = tiny.write_traffic(tmp_path / "log.jsonl", tiny.sessions(20))

    def requests(**options):
        return eagle_train.plan(target=target, gpu="H200", requests=8000, **options)["estimates"]["requests"]

    turns = eagle_train.plan(target=target, traffic=log)["estimates"]["requests"] / 20
    assert turns > 1 and requests(traffic=log, limit=500) == 500 * turns
    assert requests(traffic=log, limit=8000) == requests(limit=8001) == 8000 and requests(limit=7999) == 7999


def test_it_says_what_a_head_would_gain_at_the_load(plan):
    quiet, busy = plan(), plan(load=256)
    assert (quiet["load"]["source"], busy["load"]["concurrency"]) == ("unknown", 256)
    assert 1 < quiet["round_cost"] < 2
    assert f"{2 / busy['round_cost']:.2f}× at an acceptance length of 2.0" in planning.plan(busy)
    assert "Training + servers" not in planning.plan(quiet)
    assert "Training + servers  16" in planning.plan(plan(settings={"store.max_gb": 4000}))


def test_a_plan_for_this_machine_gives_one_figure_for_the_memory(families, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: namedtuple("memory", "total")(10**9))
    text = cli("plan", "kimi-k2.5", "--target", families / "targets/Kimi-K2.5").stdout
    (shown,), (warned,) = (
        re.findall(r"Memory +([\d.]+) GB", text),
        re.findall(r"needs about ([\d.]+) GB", text),
    )
    assert float(shown) == float(warned)


@pytest.mark.parametrize(
    ("recipe", "config", "gpu", "gib", "tokens"),
    [
        ("kimi-k2.5", "Kimi-K2.5", "H200", 72, 262_144),
        ("qwen3.6-27b", "Qwen3.6-27B", "H200", 51, 101_000),
        ("qwen3-moe", "Qwen3-30B-A3B", "H100", 57, 40_960),
        ("deepseek-v3", "DeepSeek-V3", "H200", 80, 163_840),
    ],
)
def test_extraction_holds_about_what_vllms_planner_found(plan, recipe, config, gpu, gib, tokens):
    extraction = plan(recipe, config, gpu=gpu, requests=100)["cluster"]["extraction"]
    assert extraction["weight_bytes_per_gpu"] == pytest.approx(gib * GIB, rel=0.06)
    assert extraction["context"] == pytest.approx(tokens, rel=0.1)


def test_for_kimi_k3_that_is_only_a_bound_as_vllm_also_aligns_its_pages(plan):
    assert (
        36_000
        < plan("kimi-k3", "Kimi-K3", gpu="B300", requests=100)["cluster"]["extraction"]["context"]
        < 54_000
    )


def test_what_does_not_fit_is_named_with_a_fix_that_works(plan):
    small = plan(gpu="H100")
    (fix,) = [each["fix"] for each in small["findings"] if each["code"] == "does_not_fit"]
    assert not small["fits"] and small["cluster"]["training"]["fits"]
    assert plan(gpu="H100", settings={"server.extra_args": re.search('"(.*)"', fix)[1]})["fits"]
    assert not plan(nproc=4, nodes=1)["fits"]
    assert not plan(gpu=24, nodes=8)["cluster"]["training"]["fits"]
    streaming = {"settings": {"store.max_gb": 4000}}
    assert not plan(nodes=1, **streaming)["fits"] and plan(**streaming)["cluster"]["training"]["ranks"] == 8


def test_without_a_layout_the_commands_get_the_one_that_was_assumed(plan):
    result = plan(None)
    assert 'server.extra_args="--tensor-parallel-size 8"' in str(result["findings"])
    assert result["fits"] and result["cluster"]["extraction"]["gpus_per_server"] == 8
    assert all("--tensor-parallel-size 8" in result[key] for key in ("serve_command", "extraction_command"))


@pytest.mark.parametrize("reply", [1000, 5000])
def test_the_range_has_torchspecs_run(plan, reply):
    """600,000 samples of 6 billion tokens, whose states it streams by prefill, took 1,500 H200-hours."""
    settings = {"traffic.keep_replies": True, "store.max_gb": 100}
    hours = plan(requests=600_000, prompt_tokens=10_000 - reply, reply_tokens=reply, settings=settings)[
        "gpu_hours"
    ]
    assert hours["low"] < 1500 < hours["high"] < 5 * hours["low"]


def test_hours_follow_the_traffic_and_the_gpus(plan):
    base, more = plan(requests=400_000), plan(requests=1_200_000)
    assert more["gpu_hours"]["low"] == pytest.approx(3 * base["gpu_hours"]["low"], rel=0.05)
    assert more["estimates"]["disk_bytes"] == pytest.approx(3 * base["estimates"]["disk_bytes"], rel=0.01)
    assert plan(requests=400_000, gpu="B300")["hours"]["low"] < base["hours"]["low"]
    halved = stage(plan(requests=400_000, nodes=4), "training")["hours"]["low"]
    assert 0.5 <= halved / stage(base, "training")["hours"]["low"] < 0.6
    assert [each["name"] for each in plan(requests=5000)["stages"]] == ["replies", "branches", "training"]


def test_the_advice_for_idle_servers_gives_what_it_says(plan):
    before = plan(requests=400_000)
    (found,) = [each for each in before["findings"] if each["code"] == "idle_servers"]
    after = plan(requests=400_000, settings=dict(re.findall(r"(server\.\w+)=(\d+)", found["fix"])))
    gain = stage(before, "replies")["hours"]["low"] / stage(after, "replies")["hours"]["low"]
    assert f"{gain:.1f} times" in found["message"] and "idle_servers" not in codes(after)


def test_a_sample_of_the_logs_stands_for_more(plan, tmp_path):
    few, many = (tiny.write_traffic(tmp_path / f"{n}.jsonl", tiny.sessions(n)) for n in (50, 1000))
    whole = plan(traffic=many)
    scaled = plan(traffic=few, requests=whole["estimates"]["requests"])
    assert scaled["gpu_hours"] == pytest.approx(whole["gpu_hours"], rel=0.1)


def test_only_replies_that_the_log_has_are_cheap_to_keep(plan, tmp_path, traffic):
    def hours(logs, keep):
        return stage(
            plan(traffic=logs, requests=400_000, settings={"traffic.keep_replies": keep}), "replies"
        )["hours"]

    answered = [
        {"messages": [*row["messages"], {"role": "assistant", "content": "word " * 800}]}
        for row in tiny.conversations(60)
    ]
    logs = tiny.write_traffic(tmp_path / "answered.jsonl", answered)
    assert (
        hours(traffic, True) == hours(traffic, False)
        and hours(logs, True)["low"] < hours(logs, False)["low"] / 10
    )


def test_copying_tasks_are_priced_as_reading(plan):
    both, written = (plan(requests=1500, settings={"train.copying": share}) for share in (None, 0))
    assert both["estimates"]["branch_tokens"] > 2 * written["estimates"]["branch_tokens"]
    assert 1 < stage(both, "branches")["hours"]["low"] / stage(written, "branches")["hours"]["low"] < 1.2


def test_branches_and_copying_tasks_each_prefill_the_prompts(plan):
    def hours(branches, copying):
        settings = {"train.branches": branches, "train.copying": copying}
        result = plan(requests=1500, prompt_tokens=100_000, reply_tokens=100, settings=settings)
        return stage(result, "branches")["hours"]["low"]

    assert hours(1, 1) == pytest.approx(hours(1, 0) + hours(0, 1))
    assert hours(0, 1) == pytest.approx(hours(0, 2), rel=0.01)


def test_it_says_when_tokens_are_guessed(families, target, traffic):
    for model, guessed in (families / "targets/Kimi-K2.5", True), (target, False):
        assert (
            "guessed from characters" in cli("plan", "--target", model, "--traffic", traffic).stdout
        ) == guessed


@pytest.mark.parametrize(
    ("k", "kind", "warns"), [(5, "eagle3", False), (6, "eagle3", True), (7, "dspark", False)]
)
def test_a_k_well_past_the_unroll_is_warned_of(target, k, kind, warns):
    assert (
        "k_past_unroll" in codes(eagle_train.plan(target=target, k=k, settings={"head.kind": kind}))
    ) == warns


def check_file(folder, flops, gpu="NVIDIA H200"):
    results = [{"test": "distill", "passed": True}, {"shape": "chat", "flops_per_second": flops}]
    (folder / "check.json").write_text(json.dumps({"version": 1, "gpus": [gpu], "results": results}))
    return folder / "check.json"


def test_training_takes_the_speed_of_a_check(plan, tmp_path):
    slow, fast = (plan(gpu_check=check_file(tmp_path, flops)) for flops in (100e12, 400e12))
    assert stage(slow, "training")["hours"]["low"] == pytest.approx(
        4 * stage(fast, "training")["hours"]["low"]
    )
    assert "check.json measured" in " ".join(fast["assumptions"])


def test_the_replies_take_the_speed_of_a_server(target, traffic, monkeypatch):
    def timed(url, seconds):
        clock = iter([0, seconds])
        monkeypatch.setattr("eagle_train.sizing.trial.perf_counter", lambda: next(clock))
        return eagle_train.plan(target=target, traffic=traffic, max_tokens=8, gpu="H100", server=url)

    with serving(Mock(target)) as server:
        fast, slow = timed(server.url, 10), timed(server.url, 30)
    hours = [stage(each, "replies")["hours"] for each in (fast, slow)]
    assert hours[1]["low"] == pytest.approx(3 * hours[0]["low"]) and fast["estimates"]["replies_measured"]
    assert hours[0]["low"] < 10 * 60 / 32 / 3600 < hours[0]["high"]  # 32 of the 60 requests took 10 seconds.


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nodes 2", "--gpu H200"),
        ("--gpu H200 --nodes 0", "--nodes cannot be 0"),
        ("--gpu H200 --requests 99999999999", "--requests cannot be"),
        ("--gpu H200 --prompt-tokens 99999", "does not fit the target's context"),
        ("--gpu H100 --gpu-check {check}", "Pass --gpu H200"),
        ("--gpu H200 --gpu-check {target}/config.json", "no usable gpus"),
        ("--prompt-tokens 9 --traffic {traffic}", "has its own prompts"),
    ],
)
def test_bad_input_names_the_fix(target, traffic, tmp_path, flags, named):
    given = flags.format(target=target, traffic=traffic, check=check_file(tmp_path, 1e14))
    assert named in refused("plan", "--target", target, *given.split())
