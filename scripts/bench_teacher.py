"""Compare the embedded teacher's throughput with a vLLM server's, on the same requests, taking turns.

    python scripts/bench_teacher.py RECIPE --server URL --traffic FILE

The teacher also renders the prompts and keeps the states. The server is handed token ids, at each of several
concurrencies, and its best counts. Each turn has requests of its own, so that none is in the server's cache.
"""

import argparse
import json
import time

from bench_client import bare_loop

from eagle_train.drafts.config import design_head
from eagle_train.recipe.options import resolve
from eagle_train.records import Sample
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.traffic import open_traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--server", required=True)
    parser.add_argument("--traffic", required=True)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[32, 128])
    arguments = parser.parse_args()
    recipe = resolve(arguments.recipe, {"temperature": 0})
    target, turns = target_of(recipe), []
    with open_traffic([arguments.traffic], recipe.traffic, hold_out=False) as traffic:
        requests = list(traffic.requests())
    teacher = EmbeddedTeacher(recipe, read_tensors(target), design_head(recipe.head, target).aux_layers)
    bare_loop(arguments.server, [[1, 2, 3]], 4, 1)
    for turn, concurrency in enumerate(arguments.concurrency):
        started = time.perf_counter()
        made = teacher.generate(requests[turn :: len(arguments.concurrency)])
        samples = [result for result in made if isinstance(result, Sample)]
        ours = sum(len(sample.reply) for sample in samples) / (time.perf_counter() - started)
        prompts, started = [sample.prompt for sample in samples], time.perf_counter()
        tokens = bare_loop(arguments.server, prompts, recipe.generate.max_tokens, concurrency)
        turns.append(
            {"concurrency": concurrency, "embedded": ours, "vllm": tokens / (time.perf_counter() - started)}
        )
    best = max(turns, key=lambda turn: turn["vllm"])
    print(json.dumps({"tokens_per_second": turns, "ratio": best["embedded"] / best["vllm"]}))


if __name__ == "__main__":
    main()
