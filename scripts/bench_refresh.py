"""Let traffic drift on one vLLM that is never restarted, and refresh and deploy its head under load.

    export EAGLE_TRAIN_VLLM_PYTHON=$(scripts/setup-peer vllm)
    python scripts/bench_refresh.py RUN --old FILE --new FILE --logs FILE --later FILE --out FOLDER

RUN is copied, and must be greedy. `--old` and `--new` are the load, and no head trains on them. `--logs` is the new
traffic to refresh on, and `--later` is more of it, on which a worse head is made. Each step prints a line of JSON.
"""

import argparse
import json
import os
import resource
import secrets
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain, cycle, takewhile
from pathlib import Path
from threading import Event
from typing import Any

from safetensors.torch import load_file, save_file

from eagle_train.drafts.config import read_head_config
from eagle_train.engines.command_lines import serve_command
from eagle_train.recipe.options import resolve
from eagle_train.run.folder import StoredRun
from eagle_train.target.repository import Repository
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.speculation import steady_counters

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import vllm

COUNTING, LOAD = 32, 8
"""Requests in flight."""


def say(step: str, **figures: Any) -> None:
    print(json.dumps({"step": step, **figures}), flush=True)


def command(step: str, *arguments: Any, keys: str) -> None:
    def processor_time() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, used = time.monotonic(), processor_time()
    line = [sys.executable, "-m", "eagle_train", *map(str, arguments), "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, check=False)
    result = json.loads(done.stdout or "{}")
    times = {
        "seconds": round(time.monotonic() - started),
        "processor_seconds": round(processor_time() - used),
    }
    say(step, status=done.returncode, **times, **{key: result.get(key) for key in keys.split()})


class Clients:
    def __init__(self, server: Server, max_tokens: int) -> None:
        self.server, self.max_tokens, self.failed = server, max_tokens, 0
        self.replies: dict[str, list[tuple[int, ...]]] = defaultdict(list)

    def ask(self, row: str) -> None:
        body = json.loads(row) | {"temperature": 0, "max_tokens": self.max_tokens, "return_token_ids": True}
        try:
            self.replies[row].append(
                tuple(self.server.json("/v1/chat/completions", body, retries=0)["choices"][0]["token_ids"])
            )
        except Fault:
            self.failed += 1

    def count(self, rows: Iterable[str]) -> dict[str, Any]:
        before = steady_counters(self.server)
        with ThreadPoolExecutor(COUNTING) as pool:
            list(pool.map(self.ask, rows))
        return steady_counters(self.server).since(before).acceptance.figures()

    @contextmanager
    def load(self, rows: list[str]) -> Iterator[None]:
        over, endless = Event(), cycle(rows)

        def client() -> None:
            for row in takewhile(lambda _: not over.is_set(), endless):
                self.ask(row)

        with ThreadPoolExecutor(LOAD) as pool:
            clients = [pool.submit(client) for _ in range(LOAD)]
            try:
                yield
            finally:
                over.set()
        for each in clients:
            each.result()


def spoiled(head: Path, folder: Path) -> Path:
    weights = load_file(shutil.copytree(head, folder) / "model.safetensors")
    save_file(weights | {"fc.weight": weights["fc.weight"].flip(1)}, folder / "model.safetensors")
    return folder


def main(arguments: argparse.Namespace) -> None:
    run = StoredRun.existing(shutil.copytree(arguments.run, arguments.out / "run"))
    head, (old, new) = (
        run.folder / "head",
        (path.read_text().splitlines() for path in (arguments.old, arguments.new)),
    )
    os.environ["EAGLE_TRAIN_DEPLOY_KEY"] = secrets.token_hex(16)
    settings = vllm.SETTINGS | {
        "server.swappable": True,
        "server.args": "--dtype float32 --enforce-eager --max-model-len 2048",
    }
    settings["server.env"] = settings["server.env"] | {
        "VLLM_CPU_KVCACHE_SPACE": "3",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    }
    recipe = resolve(None, {"settings": settings}, run.state.recipe)
    line = serve_command(recipe, run.target, Repository.at(head), read_head_config(head, run.target).spec)
    with vllm.started(arguments.out, line) as (url,), closing(Server(url, recipe.server)) as server:
        clients = Clients(server, recipe.generate.max_tokens)
        diagnose = "diagnose", "--metrics", url, "--from", run.folder
        refresh, outcome = (
            ("refresh", run.folder, "--deploy", url, "--traffic"),
            "outcome reason before after old_before old_after servers",
        )
        say("counted before", old=clients.count(old), new=clients.count(new))
        with clients.load(old):
            command("unchanged traffic", *diagnose, keys="drift sources")
        with clients.load(list(chain(*zip(old, new, strict=False)))):
            command("drifted traffic", *diagnose, keys="drift sources")
            command("refresh", *refresh, arguments.logs, keys=outcome)
            command("after the refresh", *diagnose, keys="drift sources")
            command("the same again", *refresh, arguments.logs, keys=outcome)
            no_replay = (
                "--force",
                "--epochs=2",
                "--set=train.replay_ratio=1e-9",
                "--set=train.learning_rate=0.01",
            )
            command("a worse head", *refresh, arguments.later, *no_replay, keys=outcome)
            command(
                "a spoiled head",
                "deploy",
                spoiled(head, arguments.out / "spoiled"),
                "--server",
                url,
                keys="servers",
            )
        say("counted after", old=clients.count(old), new=clients.count(new))
    changed = sum(reply != replies[0] for replies in clients.replies.values() for reply in replies)
    say("requests", answered=sum(map(len, clients.replies.values())), failed=clients.failed, changed=changed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    for flag in ("--old", "--new", "--logs", "--later", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    main(parser.parse_args())
