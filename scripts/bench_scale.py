"""Whether a run's data scales: opening it, a rank's memory, tokens on disk, `forget`, long sessions and `plan`.

    python scripts/bench_scale.py --json

It builds runs of 100,000 and 1,000,000 requests with narrow states, which takes about 20 minutes and 4 GB of disk.
Times and memory are taken in new processes, after their imports, with the files in the page cache.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from scale.estimate import estimate_error
from scale.synthetic import TURNS, VOCAB, Reached, Sessions, features_of, save_narrow_target

import eagle_train
import eagle_train.commands.distill
from eagle_train.files import digest
from eagle_train.records import Sample
from eagle_train.run.folder import StoredRun
from eagle_train.run.trainer import fit_here
from eagle_train.store.features import FeatureStore
from eagle_train.store.journal import Journal
from eagle_train.store.shards import SHARD_BYTES
from eagle_train.training.loader import load_batches
from eagle_train.training.loop import Trainer

SHORT_TURN, LONG_TURN, SESSION_TOKENS = 32, 1000, 100_000


def in_a_new_process(function: Callable[..., Any], *given: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *given).result()


def seconds_to_resume(sessions: Sessions) -> float:
    """The same command again, until it would take a step."""
    import torch._dynamo  # noqa: F401 (the optimizer imports it)

    started = time.perf_counter()
    sessions.train()
    return time.perf_counter() - started


def rank_peak(sessions: Sessions) -> int:
    """The most resident bytes of a rank until its first batch is loaded, with the journal open as for streaming."""
    run = StoredRun(sessions.folder)

    def load(trainer: Trainer) -> None:
        run.journal.read(trainer.validation.key.item(0).hex())
        next(load_batches(trainer.states, trainer.steps, 0, trainer.backend, 256))
        raise Reached

    with patch.object(Trainer, "run", load), suppress(Reached):
        fit_here(run)
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def journal_overhead(sessions: Sessions) -> dict[str, float]:
    """The whole journal, and then also the store's file of tokens, which has its checksums too."""
    journal = sum(path.stat().st_size for path in (sessions.folder / "replies").iterdir())
    both, plain = journal + (sessions.folder / "features/tokens").stat().st_size, 4 * sessions.distinct_tokens
    return {"journal": journal / plain, "with_the_store": both / plain}


def forget_written_mb(sessions: Sessions) -> dict[str, float]:
    """All that the process writes, in a run that shares its shards by hard links, and then in one that does not."""
    run, linked, written = StoredRun(sessions.folder), sessions.root / "linked", {}
    first = run.index.find(next(iter(run.store))).conversation
    eagle_train.capture(from_run=sessions.folder, out=linked)
    for name, folder in (
        ("linked", linked),
        ("alone", shutil.copytree(sessions.folder, sessions.root / "alone")),
    ):
        before = psutil.Process().io_counters().write_chars
        assert eagle_train.forget(folder, first)["requests"] == TURNS
        written[name] = (psutil.Process().io_counters().write_chars - before) / 1e6
        after, key = StoredRun(folder).store, run.index[sessions.requests // 2].key
        assert all(map(lambda a, b: a.equal(b), after.read(key).aux, run.store.read(key).aux))
        shutil.rmtree(folder)
    return written


def session_seconds(root: Path, turns: int) -> float:
    """To put one session into the journal and the store."""
    tokens = np.random.default_rng(0).integers(VOCAB, size=SESSION_TOKENS).tolist()
    ends = (SESSION_TOKENS * (turn + 1) // turns for turn in range(turns))
    samples = [Sample(digest(end), tokens[: end - 100], [0, *tokens[end - 99 : end]]) for end in ends]
    made = list(map(features_of, samples))
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        journal, store = Journal(Path(scratch, "replies")), FeatureStore(Path(scratch, "features"))
        store.begin({})
        started = time.perf_counter()
        for sample, features in zip(samples, made, strict=True):
            journal.add(sample)
            store.add(features)
        return time.perf_counter() - started


def measure(root: Path, requests: int) -> dict[str, Any]:
    if not (root / "target").exists():
        save_narrow_target(root / "target")
    small, large = (Sessions(root, count, SHORT_TURN) for count in (requests // 10, requests))
    short, long = (Sessions(root, requests // 50, tokens) for tokens in (SHORT_TURN, LONG_TURN))
    for sessions in (short, long, small, large):
        in_a_new_process(sessions.train)
    opening = {
        each.folder.name: in_a_new_process(seconds_to_resume, each) for each in (short, long, small, large)
    }
    peaks = [in_a_new_process(rank_peak, each) for each in (small, large)]
    forgetting = in_a_new_process(forget_written_mb, large)
    seconds = {turns: min(session_seconds(root, turns) for _ in range(5)) for turns in (20, 200)}
    return {
        "requests": [small.requests, large.requests],
        "open_seconds": opening[large.folder.name],
        "open_seconds_by_requests_x_turn_tokens": opening,
        "bytes_per_request": (peaks[1] - peaks[0]) / (large.requests - small.requests),
        "journal_overhead": journal_overhead(long)["with_the_store"],
        "journal_overhead_by_turn_tokens": {
            each.turn_tokens: journal_overhead(each) for each in (short, long)
        },
        "forget_written_mb": max(forgetting.values()),
        "forget_written_mb_by_store": forgetting,
        "shard_mb": SHARD_BYTES / 1e6,
        "session_growth": seconds[200] / seconds[20],
        "session_seconds": seconds,
        **estimate_error(root),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--requests", type=int, default=1_000_000, help="of the larger run, a multiple of 1,000"
    )
    parser.add_argument("--folder", type=Path, help="keep the runs there, and use those that are there")
    arguments = parser.parse_args()
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        root = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        result = measure(root.resolve(), arguments.requests)
    figures = (f"{key:20}{value:10.3f}" for key, value in result.items() if isinstance(value, float))
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(figures))


if __name__ == "__main__":
    main()
