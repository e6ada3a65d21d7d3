"""Run the whole product on this machine's GPUs, then test and time the step at the sizes of real heads.

    python scripts/check_gpu.py

It needs no network and no installation of eagle-train, as it makes its own target. It goes on after a failure, ends
within ten minutes, and writes every result to one JSON file. On a CPU it runs the same commands, and tiny heads.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
HEADS = ["qwen3-8b", "kimi-k2.5-mla", "qwen3-8b-dflash", "kimi-k3-dspark"]
TINY_HEADS = ["tiny", "tiny-dspark"]
RANKS = torch.cuda.device_count() or 2
SHAPES = ["chat", "agent", "long"]
PACKAGES = "torch", "triton", "transformers", "accelerate", "deepspeed", "typer"
MOST_OF_THE_TIME = 0.4
"""The share that one command may take, so that one which hangs leaves time for the others."""
MAKE_THE_TARGET = """
import pathlib, sys
from tests.support import mtp, tiny
folder, rows = pathlib.Path(sys.argv[1]), list(tiny.conversations(240))
tiny.save_llama(folder / "target", num_hidden_layers=5, max_position_embeddings=16384)
mtp.save_target(folder / "mtp", "deepseek_v3")
for row in rows[::10]:
    row |= {"temperature": 1.0, "top_p": 0.9}
rows[1]["messages"][0]["content"] = "A prompt of over 8,192 tokens. " * 270
tiny.write_traffic(folder / "chat.jsonl", rows)
"""


class Check:
    def __init__(self, folder: Path, out: Path, seconds: float) -> None:
        self.folder, self.out, self.seconds, self.started = folder, out, seconds, time.monotonic()
        self.results: list[dict] = []
        self.target, self.head = ("--target", folder / "target"), folder / "zero/head"

    def python(self, *arguments: object, **more: str) -> tuple[str, str, str]:
        """Its output, its messages, and what went wrong. Ranks end with their parent, so none outlives the limit."""
        limit = min(self.started + self.seconds - time.monotonic(), MOST_OF_THE_TIME * self.seconds)
        if limit <= 0:
            return "", "", "not run: no time was left"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"} | more
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            try:
                command = [sys.executable, *map(str, arguments)]
                status = subprocess.call(command, stdout=out, stderr=err, env=variables, timeout=limit)
                problem = f"exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                problem = f"stopped after {limit:.0f} s"
            out.seek(0), err.seek(0)
            output, messages = out.read(), err.read()
        return output, messages, problem and f"{problem}: {messages[-3000:]}"

    def command(self, *arguments: object, **variables: str) -> dict:
        output, messages, problem = self.python(
            "-m", "eagle_train", *arguments, "--json", "--debug", **variables
        )
        assert not problem, problem + output[-1000:]
        assert " is off" not in messages and "on the CPU" not in messages, messages
        return json.loads(output)

    def add(self, result: dict) -> None:
        self.results.append(result)
        print(json.dumps(result), flush=True)
        self.write(passed=False)

    def write(self, *, passed: bool) -> None:
        """After every result, so that a check which is killed leaves those that it had."""
        versions = {"python": platform.python_version()}
        for name in PACKAGES:
            with suppress(PackageNotFoundError):
                versions[name] = version(name)
        outcome = {
            "version": 1,
            "passed": passed,
            "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
            "versions": versions,
            "seconds": time.monotonic() - self.started,
            "results": self.results,
        }
        self.out.write_text(json.dumps(outcome, indent=2) + "\n")

    def attempt(self, name: str, test: Callable[["Check"], dict]) -> None:
        started = time.monotonic()
        try:
            result = {"passed": True} | test(self)
        except Exception as error:
            result = {"passed": False, "error": f"{type(error).__name__}: {error}"}
        self.add({"test": name, "seconds": round(time.monotonic() - started, 1)} | result)

    def losses(self, run: str) -> list[float]:
        return [json.loads(line)["loss"] for line in (self.folder / run / "metrics.jsonl").open()]

    def apart(self, one: str, other: str) -> float:
        return max(abs(a / b - 1) for a, b in zip(self.losses(one), self.losses(other), strict=True))


def target(check: Check) -> dict:
    *_, problem = check.python("-c", MAKE_THE_TARGET, check.folder)
    assert not problem, problem
    return {}


def distill(check: Check) -> dict:
    """Under ZeRO 2, on every GPU or on two CPU ranks."""
    data = *check.target, "--traffic", check.folder / "chat.jsonl", "--max-tokens", 24, "--epochs", 3
    data += "--set=train.batch_tokens=200", "--set=train.eval_every=20"
    try:
        report = check.command(
            "distill", *data, "--nproc", RANKS, "--set=compute.zero_stage=2", "--out", check.head.parent
        )
    except AssertionError as error:
        log = check.head.with_name("ranks.log")
        raise AssertionError(f"{error}\n{log.read_text()[-3000:] if log.exists() else ''}") from None
    losses = check.losses("zero")
    longest = json.loads((check.head / "config.json").read_text())["eagle_train"]
    assert report["runtime"]["status"] == "passed", report["runtime"]
    assert longest["trained_context"] > 8192 and losses[-1] < losses[0], (longest, losses)
    return {"ranks": RANKS, "acceptance_length": report["acceptance_length"], "steps": len(losses)}


def one_process(check: Check) -> dict:
    """Without DeepSpeed. If `distill` failed under it, the commands that follow take this head."""
    if not check.head.exists():
        check.head = check.folder / "alone/head"
    check.command("train", "--from", check.folder / "zero", "--nproc", 1, "--out", check.folder / "alone")
    apart = check.apart("zero", "alone")
    assert apart < (0.03 if GPU else 0.001), f"its losses and ZeRO's are {apart:.2%} apart"
    return {"losses_apart": apart}


def evaluate(check: Check) -> dict:
    traffic = "--traffic", check.folder / "chat.jsonl", "--limit", 20, "--max-tokens", 24
    result = check.command(
        "eval", check.head, *check.target, *traffic, "--report", check.folder / "eval.html"
    )
    assert result["acceptance_length"] > 1.1, "the head has learned nothing"
    return {"acceptance_length": result["acceptance_length"]}


def verify(check: Check, head: Path | None = None) -> dict:
    traffic = "--traffic", check.folder / "chat.jsonl"
    result = check.command("verify", head or check.head, *check.target, *traffic)
    assert result["ok"] and result["complete"] and result["runtime"]["status"] == "passed", result
    return {"tokens": result["runtime"]["tokens"]}


def generate(check: Check) -> dict:
    prompts = [word for text in ("lost card", "late order", "bike") for word in ("--prompt", text)]
    result = check.command("generate", check.head, *check.target, *prompts, "--tree", 6, "--max-tokens", 48)
    assert result["acceptance_length"] > 1, "no draft was accepted"
    return {"acceptance_length": result["acceptance_length"]}


def block_draft(check: Check, kind: str, *options: object) -> dict:
    """On the states that `distill` stored. Its report scores the draft. Single steps are noisy, so a CPU repeats them."""
    source, out = ("--from", check.folder / "zero"), ("--out", check.folder / kind)
    report = check.command("distill", *source, *out, f"--set=head.kind={kind}", "--epochs", 1, *options)
    losses = check.losses(kind)
    third = len(losses) // 3
    assert sum(losses[-third:]) < sum(losses[:third]), losses
    result = {"acceptance_length": report["acceptance_length"], "steps": len(losses)}
    if GPU:
        again = "--from", check.folder / kind, "--out", check.folder / f"{kind}-cpu"
        check.command("train", *again, CUDA_VISIBLE_DEVICES="")
        result["losses_apart"] = apart = check.apart(kind, f"{kind}-cpu")
        assert apart < 0.03, f"its losses and a CPU's are {apart:.2%} apart"
    return result


def mtp_layer(check: Check) -> dict:
    """A random one, with experts and MLA."""
    data = "--target", check.folder / "mtp/target", "--traffic", check.folder / "chat.jsonl", "--limit", 60
    options = "--set=head.kind=mtp", "--set=train.batch_tokens=128", "--max-tokens", 16, "--epochs", 1
    report = check.command("distill", *data, *options, "--nproc", RANKS, "--out", check.folder / "tuned")
    losses = check.losses("tuned")
    assert losses[-1] < losses[0] and report["runtime"]["status"] == "passed", (losses, report["runtime"])
    return {"acceptance_length": report["acceptance_length"], "steps": len(losses)}


COMMANDS = {
    "target": target,
    "distill": distill,
    "one process": one_process,
    "eval": evaluate,
    "verify": verify,
    "generate": generate,
    "dspark": lambda check: block_draft(check, "dspark", "--nproc", RANKS, "--set=compute.zero_stage=2"),
    "verify dspark": lambda check: verify(check, check.folder / "dspark/head"),
    "dflash": lambda check: block_draft(check, "dflash", "--nproc", 1, "--set=head.sliding_window=32"),
    "mtp": mtp_layer,
}


def step(check: Check, head: str, shapes: list[str]) -> None:
    """Whatever it printed before it failed is kept."""
    output, _, problem = check.python(ROOT / "scripts/check_step.py", head, *shapes)
    for line in output.splitlines():
        if line.startswith('{"head"'):
            check.add(json.loads(line))
    check.add({"head": head, "test": "step", "passed": not problem} | ({"error": problem} if problem else {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    heads = [*HEADS, "kimi-k2.5", *TINY_HEADS]
    parser.add_argument("--heads", nargs="+", choices=heads, default=HEADS if GPU else TINY_HEADS)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=SHAPES)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the JSON file")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        check = Check(Path(folder), arguments.out, arguments.seconds)
        for name, test in COMMANDS.items():
            check.attempt(name, test)
        for head in arguments.heads:
            step(check, head, arguments.shapes)
    passed = all(result["passed"] for result in check.results)
    check.write(passed=passed)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
