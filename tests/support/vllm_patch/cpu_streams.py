"""Lets vLLM's stock states connector run on a CPU, by standing in for its CUDA streams and pinned memory.

Its gathering, locking and file writing stay its own. Pass `--worker-extension-cls cpu_streams.StoodIn`.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector


class Done:
    """A stream or an event whose work is always over."""

    def __getattr__(self, name):
        return lambda *arguments: True


class CpuTorch:
    cuda = SimpleNamespace(Stream=Done, Event=Done, stream=nullcontext)

    def empty_like(self, like, pin_memory, **options):
        return torch.empty_like(like, **options)

    def __getattr__(self, name):
        return getattr(torch, name)


example_hidden_states_connector.torch = CpuTorch()


class StoodIn:
    """vLLM imports this module in each worker in order to find it."""
