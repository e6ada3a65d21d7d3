"""How much faster several ranks train than one: by the cost model, and on two real ranks beside that model.

The model is applied to the real schedule and sharing-out, with the default hyperparameters, on made-up lengths.
The real ranks run on this machine's CPU, with one thread each, under DeepSpeed's ZeRO 2.
"""

import argparse
import json
import os
import tempfile
import time
import tracemalloc
from dataclasses import replace
from datetime import timedelta
from multiprocessing.synchronize import Barrier
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from bench_context import SPEC as SMALL_HEAD
from check_step import HEADS

from eagle_train.drafts.eagle3.head import Eagle3Head
from eagle_train.processes import free_port
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Hyperparameters
from eagle_train.training.backend import Backend
from eagle_train.training.defaults import hyperparameters_for
from eagle_train.training.examples import Examples
from eagle_train.training.loader import load_batches
from eagle_train.training.objective import Objective
from eagle_train.training.scaling import Scaling, some_steps
from eagle_train.training.schedule import Schedule, epoch_tokens
from eagle_train.training.zero import ZeroBackend, join_ranks

RANKS = 8, 16, 64
CHAT, AGENT = (1, 44, 77), (20, 4500, 500)
"""A conversation's turns, and the tokens that each adds: before its reply, and in it."""
TRAFFIC = {
    "chat": ({CHAT: 500_000}, 0.6),
    "agent": ({AGENT: 500_000}, 0),
    "agent, varied": ({AGENT: 500_000}, 0.6),
    "agent, 20,000 sessions": ({AGENT: 20_000}, 0),
    "chat, 1% agent": ({CHAT: 495_000, AGENT: 5000}, 0.6),
    "chat, 0.1% agent": ({CHAT: 499_500, AGENT: 500}, 0.6),
    "chat, 20,000": ({CHAT: 20_000}, 0.6),
}
"""The conversations of each shape, and the deviation of the logarithms of their turns and lengths."""
REAL_STEPS = {
    "chat": {CHAT: 24},
    "two chats, and mostly Muon": {CHAT: 2},
    "one session, whose history both compute": {(4, 900, 60): 1},
    "one long reply beside a chat": {(1, 44, 600): 1, CHAT: 1},
}
RECIPE = Recipe()


def traffic(conversations: dict[tuple[int, int, int], int], spread: float = 0) -> Examples:
    chance = np.random.default_rng(0)

    def varied(means: np.ndarray) -> np.ndarray:
        return np.rint(means * chance.lognormal(-(spread**2) / 2, spread, len(means))).astype(np.int32)

    shapes = np.array(list(conversations), np.int32).repeat(list(conversations.values()), 0)
    turns = np.where(shapes[:, 0] > 1, varied(shapes[:, 0]).clip(1, 50), 1)
    added, replies = (varied(shapes[:, at].repeat(turns)).clip(min=2) for at in (1, 2))
    ends = (added + replies).cumsum(dtype=np.int64)
    prompts = ends - replies - np.append(0, ends)[turns.cumsum() - turns].repeat(turns)
    keys = np.arange(2 * len(ends), dtype=np.int64).view("V16")
    conversation = np.arange(len(turns), dtype=np.int32).repeat(turns)
    examples = Examples(keys, conversation, prompts.astype(np.int32), replies - 1, np.ones(len(ends)))
    return examples[prompts + replies <= 262_144]


def modelled(name: str) -> list[dict]:
    examples, rows, schedules = traffic(*TRAFFIC[name]), [], {}
    for head in ("qwen3-8b", "kimi-k2.5", "kimi-k2.5-mla"):
        hyper = hyperparameters_for(RECIPE, HEADS[head], epoch_tokens(examples))
        if (size := (hyper.epochs, hyper.batch_tokens)) not in schedules:
            schedule = Schedule(examples, hyper)
            schedules[size] = len(schedule), some_steps(schedule, 6)
        (count, steps), scaling = (
            schedules[size],
            Scaling(HEADS[head], hyper, RECIPE.compute.micro_batch_tokens),
        )
        alone, *shared = (sum(scaling.step(step, ranks) for step in steps) for ranks in (1, *RANKS))
        row = {"traffic": name, "head": head, "batch_tokens": hyper.batch_tokens, "steps": count}
        rows.append(
            row | {f"on_{ranks}": round(alone / each, 1) for ranks, each in zip(RANKS, shared, strict=True)}
        )
    return rows


def planning(shape: tuple[int, int, int], requests: int) -> dict:
    """The bytes include the examples, of which the schedule keeps three columns."""
    made = traffic({shape: requests // shape[0]})
    hyper = hyperparameters_for(RECIPE, HEADS["kimi-k2.5"], epoch_tokens(made))
    started = time.perf_counter()
    Schedule(made, hyper)
    seconds = time.perf_counter() - started
    tracemalloc.start()
    schedule = Schedule(made[np.arange(requests, dtype=np.int32)], hyper)
    schedule[0]
    held, peak = (round(size / requests, 1) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    row = {"requests": requests, "turns": shape[0], "epochs": hyper.epochs, "seconds": round(seconds, 2)}
    return row | {"bytes_per_request": held, "at_the_peak": peak}


def states_of(step: Examples, teacher: torch.Tensor) -> SimpleNamespace:
    samples, longest = {}, int((step.prompt_tokens + step.supervised).max()) + 1
    aux = torch.randn(longest, SMALL_HEAD.aux_width).bfloat16()
    for each in step:
        chance, end = torch.Generator().manual_seed(each.conversation), each.prompt_tokens + each.supervised
        ids = torch.randint(len(teacher), (longest,), generator=chance)[: end + 1]
        final, top = torch.randn(each.supervised + 1, teacher.shape[1]), torch.zeros(each.supervised + 1, 1)
        teaching = top.long(), top, final.bfloat16(), (final @ teacher.T).logsumexp(-1)
        samples[each.key] = Features(each.key, ids, each.prompt_tokens, (aux[:end],), *teaching)
    return SimpleNamespace(ahead=1, start=lambda keys: lambda: [samples[key] for key in keys])


def clocks() -> np.ndarray:
    """The second stands still while this process waits, be it for the other rank or for a core."""
    return np.array([time.perf_counter(), time.process_time()])


def take_turns(number: int, folder: Path, hyper: Hyperparameters, turns: int, barrier: Barrier) -> None:
    """Process 2 takes each step alone, and then processes 0 and 1 take it together."""
    os.dup2(2, 1)  # DeepSpeed prints there.
    torch.set_num_threads(1)
    if not (alone := number == 2):
        os.environ |= {"RANK": str(number), "LOCAL_RANK": str(number), "WORLD_SIZE": "2"}
        join_ranks(dist.FileStore(str(folder / "store"), 2), number, 2, timedelta(minutes=5))
    spec = replace(SMALL_HEAD, vocab_size=SMALL_HEAD.draft_vocab_size)
    teacher, seconds = 0.1 * torch.randn(spec.vocab_size, spec.hidden_size), {name: [] for name in REAL_STEPS}
    head = Eagle3Head(spec, torch.randn_like(teacher), torch.arange(spec.vocab_size))
    backend = (Backend if alone else ZeroBackend)(Objective(head, teacher, hyper), RECIPE.compute)
    for name, conversations in REAL_STEPS.items():
        states = states_of(step := traffic(conversations), teacher)
        for own_turn in (alone, not alone) * turns:
            barrier.wait()
            if own_turn:
                started = clocks()
                backend.step(load_batches(states, [step], 0, backend, RECIPE.compute.micro_batch_tokens))
                seconds[name].append((clocks() - started).tolist())
    (folder / f"{number}.json").write_text(json.dumps(seconds))


def measured(turns: int) -> list[dict]:
    hyper = Hyperparameters(freeze_output=True)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        barrier = torch.multiprocessing.get_context("spawn").Barrier(3)
        torch.multiprocessing.spawn(take_turns, (Path(folder), hyper, turns, barrier), 3)
        seconds = [json.loads(Path(folder, f"{number}.json").read_text()) for number in range(3)]
    scaling, rows = Scaling(SMALL_HEAD, hyper, RECIPE.compute.micro_batch_tokens), []
    for name, conversations in REAL_STEPS.items():
        *ranks, alone = (np.median(each[name], 0) for each in seconds)
        by_the_clock, by_cpu_time = alone / np.max(ranks, 0)
        figures = {
            "one_rank_seconds": alone[0],
            "modelled": scaling.speedup([traffic(conversations)], 2),
            "by_the_clock": by_the_clock,
            "by_cpu_time": by_cpu_time,
        }
        rows.append({"step": name} | {key: round(value, 2) for key, value in figures.items()})
    return rows


def main() -> None:
    parts = {
        "model": lambda: [row for name in TRAFFIC for row in modelled(name)],
        "planning": lambda: [planning(CHAT, 10**6), planning(AGENT, 10**6), planning(AGENT, 10**7)],
        "real": lambda: measured(arguments.turns),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--turns", type=int, default=3, help="how often each real step is timed")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = {part: parts[part]() for part in arguments.parts}
    if arguments.json:
        print(json.dumps(results))
    else:
        for rows in results.values():
            print(*(" | ".join(map(str, row)) for row in (rows[0], *map(dict.values, rows))), "", sep="\n")


if __name__ == "__main__":
    main()
