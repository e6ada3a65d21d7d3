"""Mends a fault of vLLM 0.32's CPU backend with DFlash and DSpark, beside those that `cpu_sampling` mends.

Its norm kernel takes only the first row of a table of weights, so every draft layer's context keys get the first
layer's key norm. Pass `--worker-extension-cls cpu_blocks.Mended`.
"""

import cpu_sampling
from torch.nn.functional import rms_norm
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model


def by_layer(model, keys):
    """`keys` is [layers, positions, heads, width]."""
    return rms_norm(keys, keys.shape[-1:], eps=model._rms_norm_eps) * model._k_norm_weights[:, None, None]


DFlashQwen3Model._normalize_context_k = by_layer


class Mended(cpu_sampling.Mended):
    """vLLM imports this module in each worker in order to find it."""
