"""Count the bytes that tensors hold at once. On the meta device that works at any size."""

import threading
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(TorchDispatchMode):
    def __init__(self, device_type="meta"):
        super().__init__()
        self.device_type, self.alive, self.now, self.most = device_type, set(), 0, 0
        self.lock = threading.RLock()

    def _freed(self, name, size):
        with self.lock:
            self.alive.discard(name)
            self.now -= size

    def add(self, tensors):
        for tensor in tensors:
            if torch.is_tensor(tensor) and tensor.device.type == self.device_type:
                storage = tensor.untyped_storage()
                with self.lock:
                    if id(storage) not in self.alive:
                        self.alive.add(id(storage))
                        self.now += storage.nbytes()
                        self.most = max(self.most, self.now)
                        weakref.finalize(storage, self._freed, id(storage), storage.nbytes())

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.add(tree_leaves(result))
        return result


class _FlexKernel(torch.autograd.Function):
    """What FlexAttention's kernel keeps and makes. Uncompiled, it would write out every score."""

    @staticmethod
    def forward(ctx, q, k, v):
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx, d_out, d_lse):
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def flex_kernel(q, k, v, **options):
    out, lse = _FlexKernel.apply(q, k, v)
    return out, SimpleNamespace(lse=lse)
