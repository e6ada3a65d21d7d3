"""Run the train stage: in this process, on ranks that we start, or on those of an outside launcher."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.files import read_json
from eagle_train.pipeline.fit import fit
from eagle_train.pipeline.run import Run
from eagle_train.processes import end_with_parent, free_port
from eagle_train.recipe.model import Recipe
from eagle_train.training.zero_config import zero_config

WAIT_FOR_DATA = timedelta(days=20)
WAIT_FOR_A_STEP = timedelta(minutes=30)
SECONDS_TO_SAVE = 300
ERROR_FILE = ".rank-error.json"


def launched() -> bool:
    """Whether torchrun, accelerate or deepspeed started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def rank_count(recipe: Recipe) -> int:
    return (
        int(os.environ["WORLD_SIZE"])
        if launched()
        else recipe.compute.nproc or max(torch.cuda.device_count(), 1)
    )


def uses_deepspeed(recipe: Recipe) -> bool:
    compute = recipe.compute
    return (
        launched()
        or rank_count(recipe) > 1
        or bool(compute.zero_stage or compute.offload_optimizer or compute.deepspeed_config)
    )


def streams_from_a_launched_server(recipe: Recipe) -> bool:
    return recipe.store.max_gb is not None and recipe.server.launch and not recipe.server.urls


def _check_server_beside_training(recipe: Recipe) -> None:
    ours, theirs = (
        set(env.get("CUDA_VISIBLE_DEVICES", "").split(",")) - {""} for env in (os.environ, recipe.server.env)
    )
    if launched() or (torch.cuda.is_available() and (not ours or not theirs or ours & theirs)):
        raise InputError(
            "Under store.max_gb the server runs beside training, so it needs GPUs of its own that every rank can reach",
            "Start it yourself and pass --server. Or on one node, without a launcher, give this command and "
            "server.env a different CUDA_VISIBLE_DEVICES each.",
        )


def check_compute(recipe: Recipe) -> None:
    """Refuse now what would fail only after the data is made."""
    if streams_from_a_launched_server(recipe):
        _check_server_beside_training(recipe)
    elif (
        recipe.store.max_gb
        and not recipe.server.urls
        and torch.cuda.is_available()
        and rank_count(recipe) > 1
    ):
        raise InputError(
            "Under store.max_gb, each rank would load the target onto the training GPUs",
            "Pass --server, or --nproc 1.",
        )
    if not launched() and 0 < torch.cuda.device_count() < rank_count(recipe):
        raise InputError(
            f"--nproc is {rank_count(recipe)}, and this node has {torch.cuda.device_count()} GPUs",
            "Lower it.",
        )
    if uses_deepspeed(recipe):
        if importlib.util.find_spec("deepspeed") is None:
            raise InputError(
                "Training on several ranks, or with ZeRO, needs DeepSpeed",
                "Install the `deepspeed` extra, or pass --nproc 1.",
            )
        zero_config(recipe.train.max_grad_norm, recipe.compute, bfloat16=False)


class Meeting:
    """Where the ranks wait, for days if need be, while rank 0 makes the data. No GPU is held until they leave."""

    def __init__(self) -> None:
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=WAIT_FOR_A_STEP))
        self.store = dist.PrefixStore(f"eagle-train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.verdict = ""

    def tell(self, verdict: str) -> None:
        if not self.verdict:
            self.verdict = verdict
            self.store.set("verdict", verdict)
            self.store.wait([f"heard/{rank}" for rank in range(1, self.size)], WAIT_FOR_A_STEP)

    def follow(self, folder: Path) -> None:
        self.store.wait(["verdict"], WAIT_FOR_DATA)
        verdict = self.store.get("verdict").decode()
        self.store.set(f"heard/{self.rank}", "")
        if verdict == "failed":
            raise EagleTrainError("Rank 0 stopped before training", "See its message.")
        if verdict == "train":
            self.train(folder)

    def train(self, folder: Path) -> None:
        from eagle_train.training.zero import ZeroEngine, join_ranks

        if self.rank == 0:
            self.tell("train")
        if not (folder / "start.json").exists():
            raise EagleTrainError(
                f"Rank {self.rank} cannot see {folder}", "Put --out on a file system that all nodes share."
            )
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        else:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        # DeepSpeed builds its extensions with the ninja that lies beside this Python.
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        join_ranks(self.store, self.rank, self.size, WAIT_FOR_A_STEP)
        try:
            fit(Run(folder), ZeroEngine)
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                raise EagleTrainError(
                    f"Rank {self.rank} lost touch with another rank", "Run the same command to resume."
                ) from error
            raise
        dist.destroy_process_group()


def _start_ranks(run: Run) -> None:
    log_file, error_file = run.folder / "ranks.log", run.folder / ERROR_FILE
    error_file.unlink(missing_ok=True)
    ranks = rank_count(run.recipe)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    defaults = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SECONDS_TO_SAVE),
    } | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    with log_file.open("ab") as log:
        # The ranks' stdout is our stderr, and carries rank 0's progress alone.
        process = subprocess.Popen(
            [*command, "-m", "eagle_train.pipeline.rank", str(run.folder)],
            env=defaults | dict(os.environ),
            stdout=2,
            stderr=log,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.terminate()
        process.wait()
        raise
    if status and error_file.exists() and error_file.stat().st_size:
        raise EagleTrainError(**read_json(error_file, f"Read {log_file}."))
    if status:
        raise EagleTrainError(
            f"A training rank died; {log_file} says which",
            "The checkpoints are intact: run the same command to resume.",
        )


@contextmanager
def trainer(folder: Path) -> Iterator[Callable[[Run], None] | None]:
    """Yield the function that trains a run. A launcher's other ranks get None, once their part is over."""
    if not launched():
        yield lambda run: _start_ranks(run) if uses_deepspeed(run.recipe) else fit(run)
        return
    meeting = Meeting()
    if meeting.rank:
        meeting.follow(folder)
        yield None
        return
    try:
        yield lambda run: meeting.train(run.folder)
    except BaseException:
        meeting.tell("failed")
        raise
    meeting.tell("finished")
