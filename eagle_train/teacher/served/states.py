"""Take the states file that an extraction server wrote for one request."""

import fcntl
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle_train.teacher.served.http import Fault

SECONDS_TO_APPEAR = 5.0
"""A network file system can take a moment to show a new file."""
NO_FILE = "the server's states file is missing"


@dataclass(frozen=True)
class StatesFile:
    states: Tensor
    """[tokens, layers, Ht]."""
    layers: list[int] | None
    """Only our own connector records them. It is also the only one that can skip leading tokens."""
    ranks_share_tokens: bool | None = None
    """Whether each token is worked on by several tensor-parallel ranks, where that is recorded."""
    stream: int | None = None
    """The server's STREAM_VARIABLE, where that is recorded."""


def _unnamed(answer: dict[str, Any], folder: Path) -> Path | None:
    """At a stop string vLLM answers before its engine has ended the request, so it names no file, and yet writes
    one. The lock has been there since the request began."""
    if not re.fullmatch(r"cmpl-\w+", request := str(answer.get("id"))):
        return None
    return next((lock.with_suffix("") for lock in folder.glob(f"{request}-*.safetensors.lock")), None)


def states_path(answer: dict[str, Any], folder: Path | None = None) -> Path | None:
    """The name comes from the server and is then deleted, so it must be of the form that vLLM gives it.
    `folder` is where this server is known to write."""
    name = (answer.get("kv_transfer_params") or {}).get("hidden_states_path")
    if not name:
        return _unnamed(answer, folder) if folder else None
    path = Path(name)
    if path.suffix != ".safetensors" or not path.name.startswith(str(answer.get("id") or "/")):
        raise Fault("the server named a states file that is not this request's")
    return path


@contextmanager
def _once_written(path: Path) -> Iterator[None]:
    """The server holds the lock while it writes. Both files are deleted afterwards."""
    lock, deadline = path.with_name(f"{path.name}.lock"), time.monotonic() + SECONDS_TO_APPEAR
    try:
        while not (lock.exists() or path.exists()) and time.monotonic() < deadline:
            time.sleep(0.05)
        with suppress(FileNotFoundError), lock.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH)
        yield
    except FileNotFoundError:
        raise Fault(NO_FILE) from None
    except PermissionError:
        raise Fault("the server's states file may not be read") from None
    except (SafetensorError, OSError):
        raise Fault("the server's states file is incomplete") from None
    finally:
        for leftover in (path, lock):
            with suppress(OSError):
                leftover.unlink()


def take(path: Path | None, tokens: list[int], skipped: int = 0) -> StatesFile:
    """Wait for the file, check that it is of `tokens`, and delete it."""
    if path is None:
        raise Fault(NO_FILE)
    with _once_written(path):
        # safetensors reports a file that it may not read as missing.
        path.open("rb").close()
        file: Any = safe_open(path, "pt")
        ids, states = file.get_tensor("token_ids").tolist(), file.get_tensor("hidden_states")
        # A server that schedules ahead can have run a step past the end.
        if ids[: len(tokens)] != tokens or states.dim() != 3 or len(states) != len(ids) - skipped:
            raise Fault("the server's states are not those of the request's tokens")
        notes = file.metadata() or {}
        recorded = (
            json.loads(notes.get(name, "null")) for name in ("layers", "ranks_share_tokens", "stream")
        )
        return StatesFile(states[: len(tokens) - skipped].clone(), *recorded)


def discard(path: Path | None) -> None:
    """Delete a file that is of no use, once the server has written it."""
    if path:
        with _once_written(path):
            pass
