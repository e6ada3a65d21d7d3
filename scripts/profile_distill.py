"""Run a command such as `distill` in this process, then print its peak memory and the seconds in each part.

    python scripts/profile_distill.py distill RECIPE --traffic FILE --out RUN

For one process on a CPU. Loading runs beside the step, in a thread, and all its time is counted.
"""

import json
import resource
import sys
import time
from collections import defaultdict
from functools import wraps

from eagle_train.cli import main
from eagle_train.commands import distill
from eagle_train.run import states
from eagle_train.training import backend, loader, loop

PARTS = {
    "replies_and_states": [(distill, "make_data")],
    "first_weights": [(distill, "start")],
    "training": [(loop.Trainer, "run")],
    "optimizer": [(backend.Backend, "_update")],
    "loading": [(states.RunStates, "start"), (loader, "pack"), (loader, "add_noise")],
    "validation": [(loop.Trainer, "_validate")],
    "checkpoints": [(loop.Trainer, "_save")],
    "export_and_report": [(distill, "export"), (distill, "report")],
}
OVERHEAD = "optimizer", "loading", "validation", "checkpoints"
seconds: dict[str, float] = defaultdict(float)


def timed(part: str, function):
    @wraps(function)
    def call(*args, **kwargs):
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += time.perf_counter() - started

    return call


if __name__ == "__main__":
    for part, places in PARTS.items():
        for owner, name in places:
            setattr(owner, name, timed(part, getattr(owner, name)))
    try:
        sys.exit(timed("all", main)())
    finally:
        share = sum(seconds[part] for part in OVERHEAD) / seconds["training"] if seconds["training"] else None
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps({"seconds": seconds, "overhead_share": share, "peak_gb": peak}, indent=2))
