"""Mends a fault of vLLM 0.32's CPU backend with DFlash and DSpark, beside those that `cpu_sampling` mends.

Its norm kernel takes only the first row of a table of weights, so every draft layer's context keys get the first
layer's key norm. Pass `--worker-extension-cls cpu_blocks.Mended`.
"""

from types import SimpleNamespace

import cpu_sampling
from torch.nn.functional import rms_norm
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model
from vllm.v1.worker.gpu.spec_decode.dflash import speculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample


def by_layer(model, keys):
    """`keys` is [layers, positions, heads, width]."""
    return rms_norm(keys, keys.shape[-1:], eps=model._rms_norm_eps) * model._k_norm_weights[:, None, None]


DFlashQwen3Model._normalize_context_k = by_layer

# Runner V2's kernels cut the vocabulary and the batch into tiles, and Triton's interpreter pays by the tile.
# So they are widened.
speculator.triton = SimpleNamespace(cdiv=speculator.triton.cdiv, next_power_of_2=lambda count: 256)
code = rejection_sample.__code__
rejection_sample.__code__ = code.replace(
    co_consts=tuple(32768 if value in (1024, 8192) else value for value in code.co_consts)
)


class Mended(cpu_sampling.Mended):
    """vLLM imports this module in each worker in order to find it."""
