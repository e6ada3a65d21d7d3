"""Child processes that do not outlive us."""

import ctypes
import signal
import socket
import sys

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent(number: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, have this process get a signal when its parent dies, even by SIGKILL."""
    if _prctl:
        _prctl(PR_SET_PDEATHSIG, int(number))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
