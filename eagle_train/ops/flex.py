"""The attention of `attention.py` on FlexAttention, for GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from eagle_train.ops.visibility import Visibility

BLOCK = 128


def _fill_blocks(x: Tensor) -> Tensor:
    """Repeat the last element up to a whole block, so that the kernel never indexes past the end."""
    return torch.cat([x, x[-1:].expand(-len(x) % BLOCK)])


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None, None], order.int()[None, None]


def block_mask(visibility: Visibility) -> BlockMask:
    """Classify blocks by their bounds alone: no rows x keys tensor is made."""
    rows, ends = _fill_blocks(visibility.rows), _fill_blocks(visibility.ends)
    padded = Visibility(rows, ends, _fill_blocks(visibility.positions), visibility.window)
    low_row, high_row = (bound[:, None] for bound in rows.view(-1, BLOCK).aminmax(dim=1))
    low_end, high_end = ends.view(-1, BLOCK).aminmax(dim=1)
    first_key = torch.arange(0, len(ends), BLOCK, device=ends.device)
    touched = (first_key <= high_row) & (low_row < high_end)
    full = (first_key + BLOCK - 1 <= low_row) & (high_row < low_end) & (visibility.window is None)

    def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return padded.allows(rows[query], key)

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full),
        *_listed(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=allows,
        seq_lengths=(len(visibility.rows), len(visibility.ends)),
    )


@functools.cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    if not compiled:
        return flex_attention
    # Small batches and evaluation each compile apart. Past the limit, torch would silently build dense scores.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True)


def _power_of_two_wide(x: Tensor) -> Tensor:
    """[rows, heads, width] -> [1, heads, rows, width padded with zeros]."""
    width = x.shape[-1]
    return pad(x, (0, max(16, 1 << (width - 1).bit_length()) - width)).transpose(0, 1)[None]


def fused_attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
    out, extras = _kernel(q.is_cuda)(
        *map(_power_of_two_wide, (q, k, v)),
        block_mask=block_mask(visibility),
        scale=1.0,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    return out[0, ..., : v.shape[-1]].transpose(0, 1), extras.lse[0].T
