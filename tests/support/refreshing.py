"""Runs to refresh, and what they hold."""

import json
import shutil
import time
from datetime import UTC, datetime

import eagle_train
from eagle_train.run.folder import StoredRun
from tests.support import tiny

QUICK = {"train.batch_tokens": 128, "train.eval_every": 999}
LENIENT = QUICK | {"refresh.may_lose": 1.0}
"""For tests of other things than the gate: the small run's old test split is a few dozen rounds."""


def copy_of(run, folder):
    return shutil.copytree(run, folder / "run")


def logs(folder, seed, count=160, days_ago=None):
    """A file of conversations that no run has, in the folder of logs."""
    (folder / "logs").mkdir(exist_ok=True)
    when = days_ago is not None and datetime.fromtimestamp(time.time() - 86400 * days_ago, UTC).isoformat()
    rows = (row | ({"timestamp": when} if when else {}) for row in tiny.conversations(count, seed=seed))
    return tiny.write_traffic(folder / "logs" / f"{seed}.jsonl", rows).parent


def refresh(run, traffic=(), settings=LENIENT, **more):
    return eagle_train.refresh(run, traffic=traffic, settings=settings, **more)


def splits(run):
    return {each.key: each.split for each in StoredRun(run).index}


def head_bytes(folder):
    return {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}


def ledger(run):
    return json.loads((run / "generations.json").read_text())
