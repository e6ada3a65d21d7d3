"""What we ask of the operating system: children that do not outlive us, a port, and memory back."""

import ctypes
import gc
import signal
import socket
import sys
import threading

PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
stop_requested = threading.Event()
"""A signal has come, and is held back until the step ends. A wait that could keep the step from ending gives up."""


def end_with_parent(number: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, have this process get a signal when its parent dies, even by SIGKILL."""
    if _libc:
        _libc.prctl(PR_SET_PDEATHSIG, int(number))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def release_memory() -> None:
    """Between stages. glibc and CUDA otherwise keep most of what a model has freed."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if _libc and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
