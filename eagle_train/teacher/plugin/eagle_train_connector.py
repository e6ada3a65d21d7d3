"""A vLLM connector that writes each request's hidden states to a file, a few megabytes at a time.

It runs in the server and needs nothing but vLLM: put this file's folder on the server's PYTHONPATH. Beside the
stock connector, it never holds a whole request in one tensor, it works on a CPU, and it records the layer ids
and the settings that change the states. With `skip_tokens` in a request's `kv_transfer_params`, it leaves out the
states of that many leading tokens. Where `eagle_train_flight` serves the files, it bounds the bytes that wait.
"""

import fcntl
import hashlib
import json
import os
import re
import struct
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    PendingSave,
)

CHUNK_BYTES = 32 << 20
DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def _header(cache: torch.Tensor, tokens: int, start: int, notes: dict[str, str]) -> bytes:
    """A safetensors header, for data that is then streamed: the ids first, then the states."""
    split, size = 8 * tokens, (tokens - start) * cache[0, :, 0].nbytes
    text = json.dumps(
        {
            "__metadata__": notes | {"start": str(start)},
            "token_ids": {"dtype": "I64", "shape": [tokens], "data_offsets": [0, split]},
            "hidden_states": {
                "dtype": DTYPES[cache.dtype],
                "shape": [tokens - start, cache.shape[1], cache.shape[3]],
                "data_offsets": [split, split + size],
            },
        }
    ).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_states(
    path: str,
    cache: torch.Tensor,
    blocks: list[int],
    token_ids: torch.Tensor,
    start: int,
    notes: dict[str, str],
) -> None:
    """`cache` is [blocks, layers, tokens in a block, width]."""
    tokens, block_size = len(token_ids), cache.shape[2]
    step = max(1, CHUNK_BYTES // cache[0].nbytes)
    # The states give the prompt away, so only the server's user and group may read them.
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o640), "wb") as file:
        file.write(_header(cache, tokens, start, notes))
        file.write(token_ids.long().numpy().tobytes())
        for first in range(start // block_size, -(-tokens // block_size), step):
            chunk = cache[blocks[first : first + step]].transpose(1, 2).flatten(0, 1)
            rows = chunk[max(start - first * block_size, 0) : tokens - first * block_size].contiguous().cpu()
            file.write(rows.view(torch.uint8).flatten().numpy().data)


def _reserved(folder: Path) -> int:
    total = 0
    for lock in folder.glob("*.safetensors.lock"):
        with suppress(OSError):
            total += int(lock.read_bytes() or 0)
    return total


def reserve(folder: Path, lock: int, size: int, most: float, seconds: float) -> bool:
    """Wait for room, and note the size in the request's lock file. One request alone may pass `most`.

    A client that waits keeps touching that file. False if none has for `seconds`.
    """
    gate = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(
            gate, fcntl.LOCK_EX
        )  # For all data-parallel workers. No small request overtakes a large one.
        while time.time() - os.fstat(lock).st_mtime < seconds:
            if not (taken := _reserved(folder)) or taken + size <= most:
                os.write(lock, str(size).encode())
                return True
            time.sleep(0.02)
        return False
    finally:
        os.close(gate)


@dataclass
class _SaveFrom(PendingSave):
    start: int = 0


class ChunkedStatesConnector(ExampleHiddenStatesConnector):
    @cached_property
    def _stream(self) -> torch.cuda.Stream | None:
        """One for all requests: torch's allocator keeps freed memory apart for each stream."""
        return torch.cuda.Stream(self._kv_cache.device) if self._kv_cache.is_cuda else None

    @cached_property
    def _notes(self) -> dict[str, str]:
        draft = self._vllm_config.speculative_config.draft_model_config.hf_config
        parallel = self._vllm_config.parallel_config
        notes = {
            "layers": sorted(draft.eagle_aux_hidden_state_layer_ids),
            "ranks_share_tokens": parallel.tensor_parallel_size > 1
            and not parallel.use_sequence_parallel_moe,
            "stream": int(getattr(envs, "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM", 0)),
        }
        return {name: json.dumps(value) for name, value in notes.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        """A file is named after its request, whose id a client can choose, so that must not be a path."""
        meta: Any = super().build_connector_meta(scheduler_output)
        for request in meta.new_req_filenames:
            if not re.fullmatch(r"[\w.:-]{1,200}", request, re.ASCII):
                name = f"{self._storage_path}/{hashlib.sha256(request.encode()).hexdigest()}.safetensors"
                meta.new_req_filenames[request] = self._request_filenames[request] = name
        return meta

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        outcome = super().request_finished(request, block_ids)
        skip = (request.kv_transfer_params or {}).get("skip_tokens")
        if (save := self._pending_saves.get(request.request_id)) is not None:
            start = min(max(skip, 0), len(save.token_ids)) if isinstance(skip, int) else 0
            self._pending_saves[request.request_id] = _SaveFrom(**vars(save), start=start)
        return outcome

    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        cache, lock = self._kv_cache, self._lock_fds.pop(pending.req_id, None)
        stream, notes, folder = self._stream, self._notes, Path(pending.filename).parent
        network = lock is not None and self._kv_transfer_config.get_from_extra_config("network", None)
        if network:
            os.utime(lock)
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(cache.device))

        def write() -> None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tokens = len(pending.token_ids)
                size = (tokens - pending.start) * cache[0, :, 0].nbytes + 8 * tokens
                if network and not reserve(
                    folder, lock, size, network["waiting_gb"] * 1e9, network["waiting_seconds"]
                ):
                    return
                if stream is not None:
                    torch.cuda.set_device(cache.device)  # A new thread starts on device 0.
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    write_states(
                        pending.filename, cache, pending.block_ids, pending.token_ids, pending.start, notes
                    )
            finally:
                if lock is not None:
                    os.close(lock)

        future = self._executor.submit(write)
        self._req_futures[pending.req_id] = future
        # In place of the stock connector's CUDA event. vLLM frees the request's blocks once `query` is true.
        self._req_copy_events[pending.req_id] = SimpleNamespace(query=future.done)
        future.add_done_callback(lambda done: self._on_write_done(pending.req_id, done))
