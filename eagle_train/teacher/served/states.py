"""Take the states file that an extraction server wrote for one request, from its folder or over the network."""

import fcntl
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle_train.teacher.plugin.eagle_train_flight import STATES_HEADER
from eagle_train.teacher.served.flight import Remote
from eagle_train.teacher.served.http import Fault, Server

SECONDS_TO_APPEAR = 5.0
"""A network file system can take a moment to show a new file."""
NO_FILE = "the server's states file is missing"
INCOMPLETE = "the server's states file is incomplete"
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I64": torch.int64}

Place = Path | Remote
Contents = tuple[Tensor, Tensor, dict[str, str]]
"""The token ids, their states, and the connector's notes."""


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
    if not re.fullmatch(r"(chat)?cmpl-[\w-]+", request := str(answer.get("id"))):
        return None
    return next((lock.with_suffix("") for lock in folder.glob(f"{request}-*.safetensors.lock")), None)


def locate(answer: dict[str, Any], server: Server) -> Place | None:
    """A file's name comes from the server and is then deleted, so it must be of the form that vLLM gives it."""
    name, request = (
        (answer.get("kv_transfer_params") or {}).get("hidden_states_path"),
        str(answer.get("id") or "/"),
    )
    if name and (Path(name).suffix != ".safetensors" or not Path(name).name.startswith(request)):
        raise Fault("the server named a states file that is not this request's")
    if uri := answer.get(STATES_HEADER):
        # A completion's prompts are numbered.
        return Remote(server, uri, Path(name).stem if name else request + "-0" * request.startswith("cmpl-"))
    if name:
        return Path(name)
    return _unnamed(answer, server.states_folder) if server.states_folder else None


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
        raise Fault(INCOMPLETE) from None
    finally:
        for leftover in (path, lock):
            with suppress(OSError):
                leftover.unlink()


def _read(path: Path) -> Contents:
    with _once_written(path):
        # safetensors reports a file that it may not read as missing.
        path.open("rb").close()
        file: Any = safe_open(path, "pt")
        return file.get_tensor("token_ids"), file.get_tensor("hidden_states").clone(), file.metadata() or {}


def _viewed(data: np.ndarray) -> Contents:
    """safetensors would copy a file that is in memory, and one can take gigabytes."""
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")

    def tensor(entry: dict[str, Any]) -> Tensor:
        first, end = entry["data_offsets"]
        return (
            torch.from_numpy(data[start + first : start + end])
            .view(DTYPES[entry["dtype"]])
            .view(entry["shape"])
        )

    try:
        header = json.loads(data[8:start].tobytes())
        return tensor(header["token_ids"]), tensor(header["hidden_states"]), header.get("__metadata__", {})
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise Fault(INCOMPLETE) from None


def take(place: Place | None, tokens: list[int], skipped: int = 0) -> StatesFile:
    """Wait for the file, check that it is of `tokens`, and leave the server none of it."""
    if place is None:
        raise Fault(NO_FILE)
    ids, states, notes = _read(place) if isinstance(place, Path) else _viewed(place.fetch())
    # A server that schedules ahead can have run a step past the end.
    if ids[: len(tokens)].tolist() != tokens or states.dim() != 3 or len(states) != len(ids) - skipped:
        raise Fault("the server's states are not those of the request's tokens")
    recorded = (json.loads(notes.get(name, "null")) for name in ("layers", "ranks_share_tokens", "stream"))
    return StatesFile(states[: len(tokens) - skipped], *recorded)


def discard(place: Place | None) -> None:
    """Delete a file that is of no use, once the server has written it."""
    if isinstance(place, Path):
        with _once_written(place):
            pass
    elif place:
        place.discard()
