"""The attention of `attention.py` on FlexAttention, for GPUs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from eagle_train.ops.attention import OverContext
from eagle_train.ops.compiling import for_any_size
from eagle_train.ops.visibility import Visibility

BLOCK = 128


def _spare_rows(rows: int) -> int:
    """Up to whole blocks, and at least two: the compiler would make another kernel for fewer."""
    return max(-rows % BLOCK, 2 * BLOCK - rows)


def padded_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _extended(x: Tensor, spare: int) -> Tensor:
    return torch.cat([x, x[-1:].expand(spare)])


def _bounds(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value in each block."""
    low, high = x.view(-1, BLOCK).aminmax(dim=1)
    return low, high


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None, None], order.int()[None, None]


def block_mask(visibility: Visibility, first: int = 0, count: int | None = None) -> BlockMask:
    """For `count` keys from `first` on. Blocks are classified by their bounds: no rows x keys tensor is made."""
    count, window = count or len(visibility.ends), visibility.window
    spare, rows = _spare_rows(count), _extended(visibility.rows, _spare_rows(len(visibility.rows)))
    padded = Visibility(rows, _extended(visibility.ends, spare), _extended(visibility.positions, spare))
    keys = slice(first, first + count + spare)
    low_row, high_row = (bound[:, None] for bound in _bounds(rows))
    low_end, high_end = _bounds(padded.ends[keys])
    first_key = torch.arange(keys.start, keys.stop, BLOCK, device=rows.device)
    touched = (first_key <= high_row) & (low_row < high_end)
    full = (first_key + BLOCK - 1 <= low_row) & (high_row < low_end)
    if window is not None:
        # Each query steps back by the window, and then has one of 0. So one kernel serves every window.
        back = _extended(visibility.query_positions - window, len(rows) - len(visibility.rows))
        padded = replace(padded, window=0, ahead=back - padded.positions[rows])
        (low_query, high_query), (low_key, high_key) = map(_bounds, (back, padded.positions[keys]))
        touched &= low_query[:, None] < high_key
        full &= high_query[:, None] < low_key
    offset = rows.new_full((), first)  # A number would be compiled in.

    def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return padded.allows(query, key + offset)

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full),
        *_listed(full),
        BLOCK_SIZE=BLOCK,
        mask_mod=allows,
        seq_lengths=(len(rows), count + spare),
    )


@functools.cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    kernel: Callable[..., Any] = flex_attention
    return for_any_size(kernel) if compiled else kernel


def _padded(x: Tensor) -> Tensor:
    """[rows, heads, width] -> [1, heads, whole blocks of rows, a power of two], filled with zeros."""
    spare = 0, padded_width(x.shape[-1]) - x.shape[-1], 0, 0, 0, _spare_rows(len(x))
    return pad(x.contiguous(), spare).transpose(0, 1)[None]


@dataclass(frozen=True)
class FusedAttention:
    most_elements: int = 2**31 - 1
    """In one call's keys. More would need another kernel, with 64-bit indices, so they go in several spans."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
        return self.over(k, v)(q, visibility)

    def over(self, k: Tensor, v: Tensor) -> OverContext:
        """The keys and values are padded once, and the steps share their block lists."""
        block = BLOCK * k.shape[1] * padded_width(max(k.shape[2], v.shape[2]))
        size, width = BLOCK * max(2, self.most_elements // block), v.shape[-1]
        parts = [(k, v)] if len(k) <= size else list(zip(k.split(size), v.split(size), strict=True))
        places = [(index * size, len(keys)) for index, (keys, _) in enumerate(parts)]
        spans = [(_padded(keys), _padded(values)) for keys, values in parts]
        masks = functools.cache(lambda visibility: [block_mask(visibility, *place) for place in places])

        def attend(q: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
            queries, outs, lses = _padded(q), [], []
            for span, mask in zip(spans, masks(visibility), strict=True):
                out, extras = _kernel(q.is_cuda)(
                    queries,
                    *span,
                    block_mask=mask,
                    scale=1.0,
                    enable_gqa=True,
                    return_aux=AuxRequest(lse=True),
                    # The compiler cannot see that every size is whole blocks, and would check each load.
                    kernel_options={"IS_DIVISIBLE": True},
                )
                outs.append(out[0, :, : len(q), :width].transpose(0, 1))
                lses.append(extras.lse[0, :, : len(q)].T)
            if len(spans) == 1:
                return outs[0], lses[0]
            lse = torch.stack(lses)
            merged = sum(share[..., None] * out for share, out in zip(lse.softmax(0), outs, strict=True))
            return torch.as_tensor(merged).to(q.dtype), lse.logsumexp(0)

        return attend


fused_attention = FusedAttention()
