"""Several ranks: starting our own, and meeting those of an outside launcher."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from eagle_train.errors import EagleTrainError
from eagle_train.files import read_json
from eagle_train.processes import end_with_parent, free_port
from eagle_train.progress import child_speaks, waiting
from eagle_train.run.folder import StoredRun
from eagle_train.run.status import met_damage
from eagle_train.run.trainer import fit_here
from eagle_train.training.backend import launched, rank_count

WAIT_FOR_DATA = timedelta(days=20)
WAIT_FOR_A_STEP = timedelta(minutes=30)
SECONDS_TO_SAVE = 300
ERROR_FILE = ".rank-error.json"
STARTED = "Rank 0 has started."
MOST_ATTEMPTS = 10
Result = TypeVar("Result")


class Rendezvous:
    """Where the ranks wait, for days if need be, while rank 0 makes the data. No GPU is held until they leave."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._speaks = os.environ.get("LOCAL_RANK") == "0"
        """For its node, whose log may be the only one that somebody reads."""
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        with waiting(f"the ranks to meet at {address}", any_rank=self._speaks):
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=WAIT_FOR_A_STEP))
        self.store = dist.PrefixStore(f"eagle-train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.verdict, self.has_trained = "", False

    def tell(self, verdict: str) -> None:
        """Only rank 0 speaks, and only once."""
        if not self.rank and not self.verdict:
            self.verdict = verdict
            self.store.set("verdict", verdict)
            with waiting("the other ranks to start"):
                self.store.wait([f"heard/{rank}" for rank in range(1, self.size)], WAIT_FOR_A_STEP)

    def follow(self) -> None:
        with waiting("rank 0 to make the data", any_rank=self._speaks):
            self.store.wait(["verdict"], WAIT_FOR_DATA)
        verdict = self.store.get("verdict").decode()
        self.store.set(f"heard/{self.rank}", "")
        if verdict == "failed":
            raise EagleTrainError("Rank 0 stopped before training", "See its message.")
        if verdict == "train":
            self.train(self._home / self.store.get("folder").decode())

    def train(self, folder: Path) -> None:
        from eagle_train.training.zero import ZeroBackend, join_ranks

        if not self.rank:
            self.store.set("folder", str(folder.relative_to(self._home)))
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
        run = StoredRun(folder)
        # One rank may wait for a reply from a server that hangs, and then for that server to come back.
        for_servers = timedelta(seconds=2 * run.recipe.server.timeout * run.streams)
        join_ranks(self.store, self.rank, self.size, WAIT_FOR_A_STEP + for_servers)
        try:
            fit_here(run, ZeroBackend)
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
                raise EagleTrainError(
                    f"Rank {self.rank} lost touch with another rank", "Run the same command to resume."
                ) from error
            raise
        dist.destroy_process_group()


def start_ranks(run: StoredRun) -> None:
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
        earlier = log.tell()
        # The ranks' stdout is our stderr, and carries rank 0's progress alone.
        process = subprocess.Popen(
            [*command, "-m", "eagle_train.stages.rank", str(run.folder)],
            env=defaults | dict(os.environ),
            stdout=2,
            stderr=log,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    try:
        with waiting(f"the ranks to start; their log is {log_file}"), log_file.open("rb") as said:
            while process.poll() is None and STARTED.encode() not in os.pread(
                said.fileno(), 1 << 20, earlier
            ):
                time.sleep(0.2)
        with child_speaks():
            status = process.wait()
    except KeyboardInterrupt:
        process.terminate()
        with waiting("the ranks to save a checkpoint and stop"):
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
def outside_launcher(folder: Path) -> Iterator[Rendezvous | None]:
    """Under one, ranks above 0 do their whole part here, and rank 0 tells them how the run ends."""
    if not launched():
        yield None
        return
    rendezvous = Rendezvous(folder)
    if rendezvous.rank:
        rendezvous.follow()
    try:
        yield rendezvous
    except BaseException:
        rendezvous.tell("failed")
        raise
    rendezvous.tell("finished")


def despite_damage(work: Callable[[], Result], folder: Path, rendezvous: Rendezvous | None) -> Result:
    """Work that meets a damaged file fails, and mends it when it is called again."""
    for _ in range(MOST_ATTEMPTS - 1):
        try:
            return work()
        except EagleTrainError:
            # An outside launcher's ranks have left, and only it can start them again.
            if (rendezvous and rendezvous.verdict and not rendezvous.has_trained) or not met_damage(
                StoredRun(folder)
            ):
                raise
    return work()
