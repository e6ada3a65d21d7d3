"""What both trainers' processes share in `bench_train.py`: the samples, and answering its orders. Linux only."""

import ctypes
import gc
import json
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

TARGET, WIDTH, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 576, [2, 15, 27]
RATE = 1e-5


def samples_of(shape: dict) -> list[dict]:
    """Random tokens, and states for all but the last. With `shared`, the prompts are prefixes of one history."""
    generator, samples = torch.Generator().manual_seed(0), []

    def rows(count: int) -> list[torch.Tensor]:
        states = torch.randn(count, 4 * WIDTH, generator=generator).bfloat16()
        return [torch.randint(4096, (count,), generator=generator), *states.split([3 * WIDTH, WIDTH], -1)]

    history = rows(max(prompt for prompt, _ in shape["samples"]))
    for prompt, reply in shape["samples"]:
        parts = zip(history if shape.get("shared") else rows(prompt), rows(reply), strict=True)
        tokens, aux, final = (torch.cat([before[:prompt], after]) for before, after in parts)
        samples.append({"prompt": prompt, "tokens": tokens, "aux": aux[:-1], "final": final[:-1]})
    return samples


def serve(prepare) -> None:
    """`prepare` takes a shape, and returns the function to time and what it has to say of its head."""
    stdout, step = sys.stdout, None
    with redirect_stdout(sys.stderr):
        for order in map(json.loads, sys.stdin):
            if "prepare" in order:
                step, facts = prepare(order["prepare"])
                gc.collect()
                print(json.dumps(facts), file=stdout, flush=True)
                continue
            if order != getattr(step, "last_order", None):
                ctypes.CDLL(None).malloc_trim(0)
            step.last_order = order
            Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
            started = time.perf_counter()
            step(**order)
            seconds = time.perf_counter() - started
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
            print(json.dumps({"seconds": seconds, "peak_gb": peak}), file=stdout, flush=True)
