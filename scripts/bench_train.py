"""Time a whole step, with its optimizer, of our trainer and of speculators 0.9.0, taking turns on the same samples.

Both have a SmolLM2-sized head in float32, with the embedding and the output layer frozen, as the peer has them.
The peer gets our matrix product and our head's sizes. For a block draft, both train the same number of anchors,
and by default every block is full, so their work is equal. Each has its own loss.

On a CPU the peer's mask is dense, and on a GPU it skips what is masked. `arithmetic_ratio` is its work over ours
where both skip that.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from eagle_train.ops.linear import linear
from eagle_train.training.optimizer import orthogonalising_flops

HERE = Path(__file__).parent
TURNS = 3
CHAT = [[44, 77]] * 16
SHAPES = {
    "chat": {"samples": CHAT, "packs": [128, 256, 512, 1024]},
    "agent": {"samples": [[3686, 410]], "packs": [4096]},
    "conversation": {"samples": [[70 * turn + 40, 30] for turn in range(20)], "shared": True, "packs": [1]},
    "large_vocabulary": {"samples": CHAT[:8], "vocabulary": 32_000, "steps": 7, "packs": [256, 512]},
}
"""Samples are [prompt, reply] lengths. The peer gets the fastest of its `packs`; a longer sample goes alone."""
BLOCK_SHAPES = {
    "chat": {"samples": CHAT[:8], "packs": [128, 256, 512]},
    "conversation": SHAPES["conversation"],
}
"""Those of a block draft by default, which take under two minutes."""
WIDTH, INNER, KEYS = 576, 1536, 192
MATRICES = [(WIDTH, times * WIDTH) for times in (3, 2, 1)] + 2 * [(KEYS, 2 * WIDTH)] + 3 * [(WIDTH, INNER)]


class Worker:
    def __init__(self, stack: ExitStack, python: str, script: str) -> None:
        command = [python, HERE / "trainers" / script]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def ask(self, **order: object) -> dict:
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def matrix_peak() -> float:
    """FLOP/s of the faster of torch's product and ours."""
    x, seconds = torch.randn(2048, 2048), []
    for product in 4 * [torch.nn.functional.linear, linear]:
        started = time.perf_counter()
        product(x, x)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


def needed_flops(shape: dict, *, every_row: bool = False) -> float:
    """A product costs 2 a weight forward, 2 for its weight's gradient and 2 for its input's, where those are needed.

    With `every_row`, as in the peer, each sample has a prompt of its own, whose rows are treated as a reply's.
    """
    steps, output = shape["steps"], shape["vocabulary"] * WIDTH
    samples = [
        (0, prompt + reply - 1) if every_row else (prompt, reply) for prompt, reply in shape["samples"]
    ]
    prompts = [prompt for prompt, _ in samples]
    live = sum(reply - 1 for _, reply in samples)
    rows = live + (max(prompts) if shape.get("shared") else sum(prompts))
    entries, rest = 2 * WIDTH * 2 * KEYS, 3 * WIDTH * WIDTH + 3 * WIDTH * INNER
    attention = 12 * WIDTH * sum((reply - 1) * (prompt + reply / 2) for prompt, reply in samples)
    per_live_row = steps * (6 * rest + 4 * output) + (steps - 1) * 6 * entries + 2 * output
    update = sum(orthogonalising_flops(matrix) for matrix in MATRICES)
    return rows * 6 * (3 * WIDTH * WIDTH + entries) + live * per_live_row + steps * attention + update


def measure(ours: Worker, peer: Worker, shape: dict) -> dict:
    head = ours.ask(prepare=shape)
    assert peer.ask(prepare=shape | head)["trained"] == head["trained"], "The two heads differ in size."
    ours.ask()
    pack = min(shape["packs"], key=lambda pack: peer.ask(pack=pack)["seconds"])
    turns = [(ours.ask(), peer.ask(pack=pack)) for _ in range(TURNS)]
    tokens, result = sum(reply - 1 for _, reply in shape["samples"]), {}
    for name, own in zip(("ours", "peer"), zip(*turns, strict=True), strict=True):
        rate = tokens / statistics.median(turn["seconds"] for turn in own)
        result[name] = {"tokens_per_second": rate, "peak_gb": max(turn["peak_gb"] for turn in own)}
    result |= {
        "peer_pack": pack,
        "speedup": result["ours"]["tokens_per_second"] / result["peer"]["tokens_per_second"],
        "memory_ratio": result["ours"]["peak_gb"] / result["peer"]["peak_gb"],
    }
    if shape["kind"] != "eagle3":
        return result | head
    flops = needed_flops(shape) / tokens * result["ours"]["tokens_per_second"]
    ratio = needed_flops(shape, every_row=True) / needed_flops(shape)
    return result | {"share_of_peak": flops / matrix_peak(), "arithmetic_ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["eagle3", "dflash", "dspark"], default="eagle3")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--anchors", type=float, default=1.0, help="the share of reply tokens, on both sides")
    parser.add_argument(
        "--block-decay", type=float, default=1.0, help="below 1, our blocks alone are shorter"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    shapes = SHAPES if arguments.kind == "eagle3" else BLOCK_SHAPES
    common = {"vocabulary": 4096, "steps": 3} | vars(arguments)
    python = subprocess.run(
        [HERE / "setup-peer", "speculators"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    with ExitStack() as stack:
        workers = Worker(stack, sys.executable, "ours.py"), Worker(stack, python.strip(), "peer.py")
        results = {
            name: measure(*workers, common | (SHAPES | shapes)[name]) for name in arguments.shapes or shapes
        }
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
