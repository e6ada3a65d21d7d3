"""The attention of `attention.py` on FlexAttention, for GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from eagle_train.ops.compiling import for_any_size
from eagle_train.ops.visibility import Visibility

BLOCK = 128


def _spare_rows(rows: int) -> int:
    """Up to whole blocks, and at least two: the compiler would make another kernel for fewer."""
    return max(-rows % BLOCK, 2 * BLOCK - rows)


def _fill_blocks(x: Tensor) -> Tensor:
    return torch.cat([x, x[-1:].expand(_spare_rows(len(x)))])


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None, None], order.int()[None, None]


@functools.lru_cache(maxsize=1)
def block_mask(visibility: Visibility) -> BlockMask:
    """Classify blocks by their bounds alone: no rows x keys tensor is made. A batch's steps share the result."""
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
        seq_lengths=(len(rows), len(ends)),
    )


@functools.cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    kernel: Callable[..., Any] = flex_attention
    return for_any_size(kernel) if compiled else kernel


def _padded(x: Tensor) -> Tensor:
    """[rows, heads, width] -> [1, heads, whole blocks of rows, a power of two], filled with zeros."""
    width = x.shape[-1]
    spare = 0, max(16, 1 << (width - 1).bit_length()) - width, 0, 0, 0, _spare_rows(len(x))
    return pad(x.contiguous(), spare).transpose(0, 1)[None]


def fused_attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
    out, extras = _kernel(q.is_cuda)(
        *map(_padded, (q, k, v)),
        block_mask=block_mask(visibility),
        scale=1.0,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    return out[0, :, : len(q), : v.shape[-1]].transpose(0, 1), extras.lse[0, :, : len(q)].T
