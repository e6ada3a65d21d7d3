"""Which device this process works on, and how tensors get there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

STAGED_BYTES = 64 << 20


def own_device() -> torch.device:
    """This rank's GPU. It is named in full, as a new thread's current device is GPU 0."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def gpu_is_full(error: RuntimeError) -> bool:
    """A tensor, a context and cuBLAS's scratch space each fail with another error."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        sign in str(error) for sign in ("CUDA error: out of memory", "ALLOC_FAILED")
    )


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For attention whose lengths change at every call: cuDNN would make a new plan for each."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _beside_the_computation(device: torch.device) -> Iterator[None]:
    """Only the calling thread, which is the loader's, waits for the copies."""
    stream = _copy_stream(device)
    # Pinning opens a context on the current device.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
    stream.synchronize()


def queued_on(device: torch.device, x: Tensor) -> Tensor:
    """`x.to(device)` for a small tensor within a step. The copy takes its turn on the device, and the host goes on."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def joined_on(device: torch.device, pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat(pieces).to(device)`. For a GPU the host copies each value once, into a little pinned memory."""
    if device.type != "cuda":
        return torch.cat(list(pieces)).to(device)
    dtype, row = reduce(torch.promote_types, (piece.dtype for piece in pieces)), pieces[0].shape[1:]
    rows = max(1, STAGED_BYTES // (row.numel() * dtype.itemsize))
    parts = [part for piece in pieces for part in piece.split(rows)]
    with _beside_the_computation(device):
        whole = torch.empty(sum(map(len, parts)), *row, dtype=dtype, device=device)
        for place, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
            place.copy_(part.pin_memory(), non_blocking=True)
    whole.record_stream(torch.cuda.default_stream(device))
    return whole
