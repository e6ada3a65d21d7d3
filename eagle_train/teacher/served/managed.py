"""Start a vLLM server for the run, wait for it, and always stop it."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from eagle_train.engines.command_checks import check_extraction
from eagle_train.engines.command_lines import extraction_command, startable
from eagle_train.errors import EagleTrainError, InputError
from eagle_train.files import remove
from eagle_train.processes import end_with_parent, free_port
from eagle_train.progress import log, waiting
from eagle_train.recipe.model import Recipe
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.served.http import Fault, Server

SECONDS_TO_STOP = 30
STATES_FOLDER = "server-states"
LAUNCHER_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"
"""Ours, under torchrun. vLLM would take them for its own."""


def _wait_until_ready(process: subprocess.Popen[bytes], server: Server, log_file: Path) -> None:
    deadline = time.monotonic() + server.settings.timeout
    while process.poll() is None:
        with suppress(Fault):
            server.text("/health")
            return
        if time.monotonic() > deadline:
            raise EagleTrainError(
                f"vLLM is not ready after {server.settings.timeout:.0f} s",
                f"Read {log_file}, or raise server.timeout.",
            )
        time.sleep(0.5)
    raise EagleTrainError(
        f"vLLM ended with status {process.returncode} while starting",
        f"Read {log_file}, and correct server.args.",
    )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The whole process group, so that no worker keeps a GPU."""
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def managed_server(
    recipe: Recipe, target: TargetSpec, layers: tuple[int, ...], folder: Path
) -> Iterator[str]:
    """Yield the URL of an extraction server on loopback. Its log and its states go into `folder`."""
    check_extraction(recipe, target, layers)
    port, states, log_file = free_port(), folder / STATES_FOLDER, folder / "vllm.log"
    variables, arguments = extraction_command(recipe, target, layers, states)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    remove(states)  # A killed run leaves its files.
    log.info("Starting vLLM. Its log is %s.", log_file)
    with log_file.open("ab") as output:
        try:
            process = subprocess.Popen(
                [*arguments, "--host", "127.0.0.1", "--port", str(port)],
                env=startable(inherited) | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        except OSError as error:
            fix = "Install vLLM, point server.command at an environment that has it, or pass --server."
            raise InputError(f"Cannot start {arguments[0]}: {error.strerror}", fix) from error
    try:
        url = f"http://127.0.0.1:{port}"
        with closing(Server(url, recipe.server)) as server, waiting(f"vLLM to start; its log is {log_file}"):
            _wait_until_ready(process, server, log_file)
        yield url
    finally:
        _stop(process)
        remove(states)
