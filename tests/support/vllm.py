"""A real vLLM on the CPU, from the environment that EAGLE_TRAIN_VLLM_PYTHON names."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from eagle_train.processes import end_with_parent, free_port

PYTHON = os.environ.get("EAGLE_TRAIN_VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not PYTHON, reason="EAGLE_TRAIN_VLLM_PYTHON is not set")
PATCHES, QUICK_START = (Path(__file__).with_name(name) for name in ("vllm_patch", "quick_start"))
SETTINGS = {
    "server.command": [PYTHON, "-m", "forking_server"],
    # The tests' longer prompts span several prefill chunks of 64.
    "server.args": shlex.split(
        "--dtype float32 --enforce-eager --enable-prefix-caching --max-num-batched-tokens 64 --max-num-seqs 8 "
        "--worker-extension-cls cpu_sampling.Mended"
    ),
    "server.env": {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        # The worker then runs in the engine's process, which saves a third of a start.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [PATCHES, QUICK_START])),
        "PYTHONDONTWRITEBYTECODE": "",
    },
}
STOCK = SETTINGS | {"server.command": [PYTHON, "-m", "vllm.entrypoints.openai.api_server"]}
"""For testing our plugins, which a forked engine would inherit and not have to import."""


def for_blocks(runner_v2, *args, extension="cpu_blocks.Mended", **env):
    """The settings for a block draft. DSpark needs runner V2, as does a mix of sliding and full layers."""
    folders = [PATCHES, PATCHES / "runner_v2" if runner_v2 else QUICK_START]
    return SETTINGS | {
        "server.args": ["--dtype", "float32", "--enforce-eager", "--worker-extension-cls", extension, *args],
        "server.env": SETTINGS["server.env"] | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | env,
    }


def without_speculation(line):
    arguments = shlex.split(line)
    return shlex.join(arguments[: arguments.index("--speculative-config")])


class Running:
    """A command line as eagle-train prints it, on loopback. It can be killed, and started again on its port."""

    def __init__(self, folder, line):
        self.port, self.line = free_port(), line
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / f"{self.port}.log"
        self.start()

    def start(self):
        with self.log.open("a") as log:
            command = [*shlex.split(self.line), "--host", "127.0.0.1", "--port", str(self.port)]
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, preexec_fn=end_with_parent
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + 500
        while not _healthy(self.port):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-6000:]
            time.sleep(0.3)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def started(folder, *lines):
    """Run command lines side by side, and yield their URLs."""
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(Running(folder, line))) for line in lines]
        for server in servers:
            server.wait_until_ready()
        yield [server.url for server in servers]


def _healthy(port):
    with suppress(httpx.HTTPError):
        # Plain HTTP needs no certificates, and loading them at each try would take a tenth of a core.
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).is_success
    return False
