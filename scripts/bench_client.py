"""Compare the reply client's throughput with a bare loop of concurrent requests, on one server.

    python scripts/bench_client.py RECIPE --server URL --traffic FILE

The client also renders each prompt on the server and journals each reply; the bare loop is handed token ids.
The two take turns on the same requests, and the client's preflight is not timed.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from eagle_train.drafts.config import design_head
from eagle_train.recipe.options import resolve
from eagle_train.records import Request, Sample
from eagle_train.store.journal import Journal
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.interface import Teacher
from eagle_train.traffic import open_traffic


def through_the_client(teacher: Teacher, requests: list[Request], journal: Journal) -> list[Sample]:
    samples = []
    for result in teacher.generate(requests):
        if isinstance(result, Sample):
            journal.add(result)
            samples.append(result)
    return samples


def bare_loop(url: str, prompts: list[list[int]], max_tokens: int, concurrency: int) -> int:
    with httpx.Client(base_url=url, timeout=None) as client, ThreadPoolExecutor(concurrency) as pool:

        def ask(prompt: list[int]) -> int:
            body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
            return client.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]

        return sum(pool.map(ask, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--server", required=True)
    parser.add_argument("--traffic", required=True)
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    recipe = resolve(arguments.recipe, {"server": arguments.server, "temperature": 0})
    target = target_of(recipe)
    with open_traffic([arguments.traffic], recipe.traffic, hold_out=False) as traffic:
        requests = list(traffic.requests())
    layers = design_head(recipe.head, target).aux_layers
    rates: dict[str, list[float]] = {"client": [], "bare": []}
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_teacher(recipe, read_tensors(target), layers, Path(scratch), "replies") as teacher,
    ):
        journal = Journal(Path(scratch, "replies"))
        # This pass fills the server's prefix cache for both.
        prompts = {sample.key: sample.prompt for sample in through_the_client(teacher, requests, journal)}
        ordered = [prompts[request.key] for request in requests if request.key in prompts]
        for turn in range(arguments.turns):
            journal = Journal(Path(scratch, f"replies-{turn}"))
            started = time.perf_counter()
            tokens = bare_loop(
                arguments.server, ordered, recipe.generate.max_tokens, recipe.server.concurrency
            )
            rates["bare"].append(tokens / (time.perf_counter() - started))
            started = time.perf_counter()
            tokens = sum(len(sample.reply) for sample in through_the_client(teacher, requests, journal))
            rates["client"].append(tokens / (time.perf_counter() - started))
    print(json.dumps({"tokens_per_second": rates, "ratio": sum(rates["client"]) / sum(rates["bare"])}))


if __name__ == "__main__":
    main()
