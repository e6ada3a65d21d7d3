"""A pretended CUDA device: real CPU tensors whose storage carries a tag, and that obey CUDA's rules on mixing.

Run a command on it, with every socket but loopback's refused:

    python -m tests.support.fake_cuda COMMANDS.json RESULTS.json

COMMANDS gives each case's free bytes on the device, if they are few, and its arguments for eagle-train.
The kernels that need a real GPU have plain stand-ins.
"""

import json
import socket
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # It takes stock of torch.cuda, so it comes before the stand-ins.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
HOST_READS = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.equal.default,
    aten._unique2.default,
}
TOTAL_BYTES = 80 * 10**9


@dataclass
class Record:
    faults: list = field(default_factory=list)
    """Kept as well as raised, since the product catches some errors and goes on."""
    counts: Counter = field(default_factory=Counter)
    free_bytes: int = TOTAL_BYTES

    def fail(self, message):
        self.faults.append(message)
        raise RuntimeError(message)


record = Record()


def on_gpu(x):
    with torch._C.DisableTorchFunction():
        return isinstance(x, Tensor) and getattr(x.untyped_storage(), "on_gpu", False)


def _tagged(value, gpu=True):
    with torch._C.DisableTorchFunction():
        for x in tree_leaves(value):
            if isinstance(x, Tensor) and not x.is_meta:
                x.untyped_storage().on_gpu = gpu
    return value


def _is_gpu(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class Operators(TorchDispatchMode):
    """Below autograd, so that gradients are tagged too."""

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        operands = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        if not any(map(on_gpu, operands)):
            return op(*arguments, **keywords)
        if op is aten.copy_.default:
            return op(*arguments, **keywords)
        if op in INDEXING and on_gpu(arguments[0]):  # The indices may be on the host.
            operands = [arguments[0], *arguments[2:3]]
        # A backward pass makes its own zeros, in C++, where they get no tag.
        forward = torch._C._current_autograd_node() is None
        if forward and any(x.dim() and x.numel() and not on_gpu(x) for x in operands):
            record.fail(f"{op} got tensors on both cuda and cpu")
        if keywords.get("generator") is not None:
            record.fail(f"{op} got a cpu generator for a tensor on cuda")
        record.counts["host reads"] += op in HOST_READS
        return _tagged(op(*arguments, **keywords))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gpu):
        ctx.back = on_gpu(x)
        return _tagged(x.clone(), gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _tagged(gradient.clone(), ctx.back), None


def _moved(x, gpu):
    if on_gpu(x) == gpu:
        return x
    if gpu and x.nbytes > record.free_bytes:
        raise torch.OutOfMemoryError("CUDA out of memory")
    record.counts["host reads"] += not gpu
    return _Move.apply(x, gpu)


def _to(x, *arguments, copy=False, **keywords):
    like = arguments[0] if arguments else None
    arguments = (GPU, *arguments[1:]) if isinstance(like, int) else arguments
    keywords |= {"device": GPU} if isinstance(keywords.get("device"), int) else {}
    device, dtype, _, _ = torch._C._nn._parse_to(*arguments, **keywords)
    if x.is_meta or (device is not None and device.type == "meta"):
        return x.to(*arguments, **keywords) if not _is_gpu(device) else x
    gpu = on_gpu(like) if isinstance(like, Tensor) else on_gpu(x) if device is None else _is_gpu(device)
    return _moved(x.to(dtype or x.dtype, copy=copy), gpu)


def _attention(*arguments, **keywords):
    if on_gpu(arguments[0]) and torch.backends.cuda.cudnn_sdp_enabled():
        record.fail("cuDNN's attention would plan anew for this length")
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)


def _mm(a, b, out_dtype=None):
    if out_dtype and not on_gpu(a):
        record.fail("out_dtype needs cuda")
    record.counts["float32 logits"] += bool(out_dtype)
    return torch.mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype))


def _numpy(x, *arguments, **keywords):
    if on_gpu(x):
        record.fail("a tensor on cuda has no numpy form")
    return x.numpy(*arguments, **keywords)


def _pinned(x):
    if on_gpu(x):
        record.fail("only a tensor on the cpu can be pinned")
    return x.clone()


def _listed(x):
    record.counts["host reads"] += on_gpu(x)
    return x.tolist()


STAND_INS = {
    Tensor.device.__get__: lambda x: GPU if on_gpu(x) else x.device,
    Tensor.is_cuda.__get__: on_gpu,
    Tensor.is_cpu.__get__: lambda x: x.is_cpu and not on_gpu(x),
    Tensor.to: _to,
    Tensor.cuda: lambda x, *_, **__: _moved(x, True),
    Tensor.cpu: lambda x: _moved(x, False),
    Tensor.numpy: _numpy,
    Tensor.tolist: _listed,
    Tensor.pin_memory: _pinned,
    torch.mm: _mm,
    torch.histc: lambda x, **bins: torch.histc(x.float(), **bins),  # Only CUDA's takes integers.
    torch.nn.functional.scaled_dot_product_attention: _attention,
}


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function in STAND_INS:
            return STAND_INS[function](*arguments, **keywords)
        if function is torch.device:
            return GPU if arguments == (0,) else function(*arguments, **keywords)
        if _is_gpu(device := keywords.get("device")):
            if keywords.get("generator") is not None:
                record.fail(f"{function} got a cpu generator for a tensor on cuda")
            result = function(*arguments, **keywords | {"device": CPU})
            return _moved(result, True) if any(result is x for x in arguments) else _tagged(result)
        result = function(*arguments, **keywords)
        if device is not None and torch.device(device).type == "cpu":
            return _moved(result, False)
        return _tagged(result) if function is Tensor.new_tensor and on_gpu(arguments[0]) else result


def _flex(q, k, v, block_mask, scale, enable_gqa, return_aux, kernel_options):
    """As the compiled kernel reads its arguments: only listed blocks, and the mask only in those that are not full."""
    record.counts["fused attention"] += 1
    rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    assert (
        on_gpu(q)
        and (len(rows), len(keys)) == block_mask.seq_lengths
        and not len(rows) % 128 + len(keys) % 128
    )

    def listed(counts, indices):
        chosen = torch.arange(indices.shape[-1], device=q.device) < counts[0, 0, :, None]
        blocks = torch.zeros_like(chosen).scatter(1, indices[0, 0].long(), chosen)
        return blocks[rows // 128][:, keys // 128]

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(
        0, 0, rows[:, None], keys
    )
    visible |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, seen = (scale * q.float() @ k.mT).masked_fill(~visible, -1e30), visible.any(-1)
    out = (scores.softmax(-1) * seen[:, None]) @ v
    return out.to(q.dtype), SimpleNamespace(lse=scores.logsumexp(-1).masked_fill(~seen, -torch.inf))


class _Stream:
    def __init__(self, device):
        assert _is_gpu(device)

    def synchronize(self):
        pass


def _connect(real):
    def connect(self, address):
        if self.family != socket.AF_UNIX and address[0] != "127.0.0.1":
            record.fail("a connection beyond this machine")
        return real(self, address)

    return connect


def _lookup(real):
    def getaddrinfo(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            record.fail(f"a download from {host}")
        return real(host, *arguments, **keywords)

    return getaddrinfo


@contextmanager
def pretended():
    """In this thread, and in every thread that it starts."""
    from eagle_train.ops import flex, loss

    run = threading.Thread.run

    def run_on_the_device(thread):
        with Functions(), Operators():
            run(thread)

    properties = SimpleNamespace(
        total_memory=TOTAL_BYTES,
        major=9,
        minor=0,
        name="Pretended",
        memory_clock_rate=2e6,
        memory_bus_width=5120,
    )
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda *_: properties,
        "get_device_capability": lambda *_, **__: (9, 0),
        "get_device_name": lambda *_: properties.name,
        "mem_get_info": lambda *_: (record.free_bytes, TOTAL_BYTES),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: True,
        **dict.fromkeys(("Stream", "default_stream"), _Stream),
        **dict.fromkeys(("stream", "device"), lambda *_: nullcontext()),
        **dict.fromkeys(("set_device", "empty_cache", "synchronize"), lambda *_: None),
        **dict.fromkeys(("max_memory_allocated", "memory_reserved", "memory_allocated"), lambda *_: 0),
    }
    with ExitStack() as stack:
        for context in (
            patch.multiple(torch.cuda, **cuda),
            patch.multiple(
                torch.accelerator,
                is_available=lambda: True,
                current_accelerator=lambda **_: torch.device("cuda"),
                current_device_index=lambda: 0,
                current_stream=lambda: SimpleNamespace(is_capturing=lambda: False),
            ),
            patch.object(Tensor, "record_stream", lambda x, stream: None),
            patch.object(threading.Thread, "run", run_on_the_device),
            patch.object(socket.socket, "connect", _connect(socket.socket.connect)),
            patch.object(socket, "getaddrinfo", _lookup(socket.getaddrinfo)),
            patch.object(flex, "_kernel", lambda compiled: _flex),
            patch.object(loss, "for_any_size", lambda function, backend: function),
            Functions(),
            Operators(),
        ):
            stack.enter_context(context)
        yield record


def _planted():
    """The faults that the device must notice."""
    record.faults, record.free_bytes = [], TOTAL_BYTES
    x = torch.ones(2, device="cuda")
    for fault in (
        lambda: x + torch.ones(2),
        lambda: torch.ones(2)[x.long()],
        lambda: (2 * x).numpy(),
        lambda: socket.getaddrinfo("localhost", 80),
    ):
        with suppress(RuntimeError):
            fault()
    return record.faults


def main(commands, results):
    from tests.support.runs import cli

    outcomes = {}
    with pretended():
        for name, (free_bytes, arguments) in json.loads(Path(commands).read_text()).items():
            record.faults, record.counts, record.free_bytes = [], Counter(), free_bytes or TOTAL_BYTES
            result = cli(*arguments, "--json")
            outcomes[name] = {
                "status": result.exit_code,
                "result": json.loads(result.stdout or "null"),
                "stderr": result.stderr,
                "faults": record.faults,
                "counts": record.counts,
            }
        outcomes["planted"] = _planted()
    Path(results).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
