"""Real DeepSpeed on CPU ranks, against one process."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.processes import free_port
from eagle_train.run.folder import StoredRun
from eagle_train.run.trainer import schedule_of
from eagle_train.training.costs import Costs
from eagle_train.training.sharing import share
from tests.support.runs import finish, last_checkpoint, lines, refused, start, wait_until

BIN = Path(sys.executable).parent
UNEVEN = {
    "train.batch_tokens": 22,
    "train.epochs": 1,
    "train.eval_every": 10,
    "train.max_grad_norm": 0.5,
    "train.weight_decay": 0.1,
    "compute.micro_batch_tokens": 20,
}


@pytest.fixture(scope="module")
def alone(run, tmp_path_factory):
    """One process's run, for each optimizer. The others inherit its recipe through --from."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("muon", "adamw")}
    for name, folder in folders.items():
        eagle_train.train(from_run=run, out=folder, settings=UNEVEN | {"train.optimizer": name})
    return folders


def command(source, out, *settings):
    return (
        "train",
        "--from",
        source,
        "--out",
        out,
        *(f"--set=compute.{setting}" for setting in ("micro_batch_tokens=20", *settings)),
    )


def assert_same_run(folder, reference):
    torch.testing.assert_close(last_checkpoint(folder), last_checkpoint(reference), atol=2e-4, rtol=1e-3)
    for ours, theirs in zip(lines(folder / "metrics.jsonl"), lines(reference / "metrics.jsonl"), strict=True):
        for varying in ("tokens_per_second", "memory_gb"):
            del ours[varying], theirs[varying]
        assert ours == pytest.approx(theirs, rel=1e-3)


def ranks_of(process):
    return [
        child
        for child in psutil.Process(process.pid).children(recursive=True)
        if "LOCAL_RANK" in child.environ() and "eagle_train.stages.rank" in child.cmdline()
    ]


def test_the_data_has_an_empty_rank_uneven_batches_and_clipping(alone):
    run = StoredRun(alone["muon"])
    head = read_head(run.folder / "start", run.tensors).build(run.tensors)
    hyper, steps = schedule_of(run, head.spec)
    shares = [[list(map(list, own)) for own in share(step, 2, 20, Costs(head, hyper))] for step in steps]
    assert any(second == [[]] for _, second in shares)
    assert any(len(first) > 1 for first, _ in shares) or any(
        first != [[]] != second for first, second in shares
    )
    assert max(row["grad_norm"] for row in lines(alone["muon"] / "metrics.jsonl")) > 0.5


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("muon", ["zero_stage=1"]),
        ("adamw", ["zero_stage=2"]),
        ("muon", ["zero_stage=2", "offload_optimizer=true"]),
    ],
)
def test_two_ranks_equal_one_process(alone, tmp_path, optimizer, settings):
    out, err = finish(start(*command(alone[optimizer], tmp_path, *settings), "--nproc", 2, "--json"))
    assert json.loads(out)["head"] == str(tmp_path / "head") and "validation acceptance length" in err
    assert_same_run(tmp_path, alone[optimizer])


def test_two_nodes_under_torchrun_with_a_users_config(alone, tmp_path):
    config = tmp_path / "ds.json"
    config.write_text(
        json.dumps(
            {
                "zero_optimization": {"stage": 1, "reduce_bucket_size": 5000},
                "train_batch_size": "auto",
                "gradient_clipping": 9,
            }
        )
    )
    torchrun = (
        BIN / "torchrun",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    arguments = command(alone["adamw"], tmp_path / "run", f"deepspeed_config={config}")
    nodes = [start(*arguments, "--json", launcher=(*torchrun, f"--node-rank={node}")) for node in range(2)]
    (first, err), (second, _) = map(finish, nodes)
    assert json.loads(first)["head"] and not second and "sets gradient_clipping" in err
    assert_same_run(tmp_path / "run", alone["adamw"])


def test_under_the_deepspeed_launcher_from_raw_traffic(run, target, traffic, tmp_path):
    launcher = (
        BIN / "deepspeed",
        "--num_accelerators=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    )
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(json.loads((run / "run.json").read_text())["recipe"]))
    arguments = "distill", recipe, "--traffic", traffic, "--out", tmp_path / "run"
    out, _ = finish(start(*arguments, launcher=launcher, module="--module"))
    assert "Acceptance length" in out
    assert_same_run(tmp_path / "run", run)


def test_under_accelerate_launch_in_bfloat16(alone, tmp_path):
    launcher = (
        BIN / "accelerate",
        "launch",
        "--use_deepspeed",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    )
    finish(start(*command(alone["muon"], tmp_path, "precision=bfloat16"), launcher=launcher))
    master = last_checkpoint(tmp_path)["weight/fc.weight"]
    assert master.dtype == torch.float32 and not master.equal(master.bfloat16().float())
    ours, theirs = (
        [row["loss"] for row in lines(folder / "metrics.jsonl")] for folder in (tmp_path, alone["muon"])
    )
    assert ours == pytest.approx(theirs, rel=0.03) and ours != pytest.approx(theirs, rel=1e-5)


def test_resumed_from_one_rank_to_two_and_back_with_one_wandb_run(alone, tmp_path):
    arguments = *command(alone["muon"], tmp_path, "save_every=1000"), "--set", "tracking.wandb_project=test"
    for ranks, until in ((1, 3), (2, 14)):
        process = start(*arguments, "--nproc", ranks)
        wait_until(lambda until=until: len(lines(tmp_path / "metrics.jsonl")) >= until, process)
        process.send_signal(signal.SIGTERM)
        assert "Stopped" in finish(process, 1)[1]
        assert (
            max(tmp_path.glob("checkpoints/step-*")).stem
            == f"step-{len(lines(tmp_path / 'metrics.jsonl')):08d}"
        )
    assert len(lines(tmp_path / "metrics.jsonl")) < len(lines(alone["muon"] / "metrics.jsonl"))
    finish(start(*arguments, "--nproc", 1))
    assert_same_run(tmp_path, alone["muon"])
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert (
        len(logs) == 3
        and len({log.name for log in logs}) == 1
        and b"validation_acceptance_length" in max(logs).read_bytes()
    )
    assert not list(tmp_path.glob("wandb/*/files/requirements.txt"))


def test_a_killed_rank_ends_the_job_and_the_rerun_finishes(alone, tmp_path):
    arguments = *command(alone["muon"], tmp_path, "save_every=1"), "--nproc", 2
    process = start(*arguments)
    wait_until(lambda: len(lines(tmp_path / "metrics.jsonl")) >= 4, process)
    ranks = ranks_of(process)
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
    assert "rank" in finish(process, 1)[1].splitlines()[-1].lower() and not psutil.wait_procs(ranks, 5)[1]

    process = start(*arguments)
    wait_until(lambda: len(lines(tmp_path / "metrics.jsonl")) >= 12, process)
    (writer,) = [rank for rank in ranks_of(process) if rank.environ()["RANK"] == "0"]
    saving = False
    while not saving:
        writer.resume()
        while not any(name.startswith(".") for name in os.listdir(tmp_path / "checkpoints")):  # noqa: PTH208
            assert process.poll() is None
        writer.suspend()
        saving = bool(list(tmp_path.glob("checkpoints/.*")))
    writer.kill()
    last = finish(process, 1)[1].splitlines()[-1]
    assert last.startswith("error: ") and "resume" in last

    finish(start(*arguments))
    assert_same_run(tmp_path, alone["muon"])


@pytest.mark.parametrize(
    ("config", "named"),
    [({"zero_optimization": {"stage": 3}}, "ZeRO stage"), ({"fp16": {"enabled": True}}, "float16")],
)
def test_a_config_that_cannot_work_is_refused_before_any_work(run, tmp_path, config, named):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert named in refused(*command(run, tmp_path / "out", f"deepspeed_config={tmp_path / 'ds.json'}"))
    assert not (tmp_path / "out").exists()


def test_a_failing_tracker_does_not_stop_training(run, tmp_path, monkeypatch, caplog):
    from torch.utils.tensorboard import SummaryWriter

    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(SummaryWriter, "add_scalar", lambda *arguments: 1 / 0)
    eagle_train.train(
        from_run=run, out=tmp_path, settings={"tracking.wandb_project": "test", "tracking.tensorboard": True}
    )
    assert "install the `wandb` extra" in caplog.text and caplog.text.count("tensorboard is off") == 1
    assert_same_run(tmp_path, run)
