"""Run the command line, and look into run folders."""

import json
import os
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from eagle_train.cli import app
from eagle_train.run.folder import StoredRun

SMALL = {"generate.max_tokens": 24, "train.epochs": 2, "train.batch_tokens": 96, "train.eval_every": 4}
GENTLE = SMALL | {"train.fitted_start": False, "train.learning_rate": 0.009}
"""For runs whose states are rounded apart. A fitted start and the default rate would magnify the difference."""
SMALL_FLAGS = [f"--set={key}={value}" for key, value in SMALL.items()]
GENTLE_FLAGS = [f"--set={key}={value}" for key, value in GENTLE.items()]


def cli(*arguments):
    """In this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def cli_json(*arguments, status=0):
    result = cli(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def refused(*arguments):
    """The one line of a command that must exit with 2."""
    result = cli(*arguments)
    assert result.exit_code == 2, result.output
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.stderr.endswith(line + "\n") and not result.stdout
    return line


def start(*arguments, launcher=(sys.executable,), module="-m"):
    """In a process group of its own, on one thread."""
    return subprocess.Popen(
        [*map(str, launcher), module, "eagle_train", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"},
    )


def wait_until(condition, process, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def finish(process, status=0):
    out, err = process.communicate(timeout=500)
    assert process.returncode == status, err[-4000:]
    return out, err


def lines(path):
    """The whole lines of a JSONL file that may be growing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def last_checkpoint(folder):
    return load_file(max((folder / "checkpoints").glob("step-*")))


def codes(result, severity=None):
    return [finding["code"] for finding in result["findings"] if severity in (None, finding["severity"])]


@contextmanager
def watching(*folders):
    """Yield a list that fills with the folders' total size, as often as it can be taken."""
    sizes, over = [], threading.Event()

    def watch():
        while not over.wait(0.002):
            with suppress(FileNotFoundError):
                sizes.append(
                    sum(
                        path.stat().st_size
                        for folder in folders
                        if folder.exists()
                        for path in folder.rglob("*")
                        if path.is_file()
                    )
                )

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        over.set()
        thread.join()


def assert_similar_training(folder, reference):
    """States from a prefill and from decoding differ in float32's last bits, which bfloat16 now and then rounds apart."""
    for ours, theirs in zip(lines(folder / "metrics.jsonl"), lines(reference / "metrics.jsonl"), strict=True):
        assert ours["tokens"] == theirs["tokens"] and ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
    for name, weight in last_checkpoint(reference).items():
        assert (
            not name.startswith("weight/")
            or (last_checkpoint(folder)[name] - weight).norm() < 0.01 * weight.norm()
        )


def replies_of(folder):
    """The journal's rows, in the order in which they came."""
    journal = StoredRun(folder).journal
    return [vars(journal.read(key)) for key in journal]


def own_replies_of(folder):
    """Without the branches."""
    index = StoredRun(folder).index
    return [row for row in replies_of(folder) if not index.find(row["key"]).branch]


def shards(folder):
    return sorted(folder.rglob("*.shard"))


def unpacked(name, folder):
    """The run that an earlier release made, from its archive."""
    with tarfile.open(Path(__file__).parents[1] / "commands" / name) as archive:
        archive.extractall(folder, filter="data")
    for path in folder.rglob("*.json"):
        path.write_text(
            path.read_text().replace("@TARGET@", "@ROOT@/run/target").replace("@ROOT@", str(folder))
        )
    return folder / "run"


def shard_bytes(folder):
    return sum(path.stat().st_size for path in shards(folder))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
