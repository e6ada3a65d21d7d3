"""Attention over fixed keys that also returns its log-sum-exp, and the merge with a draft's own chain."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from eagle_train.ops.visibility import Tile, Visibility

Attention = Callable[[Tensor, Tensor, Tensor, Visibility], tuple[Tensor, Tensor]]
"""Scaled queries [R, n, d], keys [N, m, d], values [N, m, dv] -> output [R, n, dv], log-sum-exp [R, n]."""
OverContext = Callable[[Tensor, Visibility], tuple[Tensor, Tensor]]
"""The same, with the keys and values given."""


def widen(x: Tensor) -> Tensor:
    """At least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def exp_(x: Tensor) -> Tensor:
    """In place. On a CPU, torch's `exp` is 25 times slower where the result is 0, and its `exp2` is not."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def over_context(kernel: Attention, k: Tensor, v: Tensor) -> OverContext:
    """For attending several times. Whatever form the kernel needs them in is made, and kept for gradients, once."""
    if over := getattr(kernel, "over", None):
        return over(k, v)
    k, v = widen(k), widen(v)
    return lambda q, visibility: kernel(q, k, v, visibility)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    k, v = widen(k).repeat_interleave(group, 1), widen(v).repeat_interleave(group, 1)
    scores = torch.einsum("rnd,jnd->rnj", widen(q), k).masked_fill(~visibility.dense()[:, None], -torch.inf)
    return torch.einsum("rnj,jnd->rnd", scores.softmax(-1), v), scores.logsumexp(-1)


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, visibility: Visibility) -> tuple[Tensor, Tensor]:
    """Memory is linear in length: the backward pass recomputes each tile's scores."""
    rows, heads = q.shape[:2]
    grouped = widen(q).unflatten(1, (k.shape[1], -1)).transpose(0, 1).contiguous()
    out, lse = _Tiled.apply(grouped, widen(k), widen(v), visibility.tiles)
    return out.transpose(0, 1).reshape(rows, heads, -1), lse.transpose(0, 1).reshape(rows, heads)


def _of_keys(x: Tensor, tile: Tile) -> Tensor:
    """[N, m, width] -> [m, keys, width]."""
    return (x[tile.keys] if isinstance(tile.keys, slice) else x.index_select(0, tile.keys)).transpose(0, 1)


def _add_to_keys(total: Tensor, tile: Tile, x: Tensor) -> None:
    if isinstance(tile.keys, slice):
        total[tile.keys] += x.transpose(0, 1)
    else:
        total.index_add_(0, tile.keys, x.transpose(0, 1).contiguous())


def _scores(q: Tensor, keys: Tensor, tile: Tile) -> Tensor:
    """[m, queries, group, keys]."""
    block = q[:, tile.queries]
    scores = (block.flatten(1, 2) @ keys.mT).unflatten(1, block.shape[1:3])
    if tile.hidden is not None:
        scores[..., -tile.hidden.shape[1] :].masked_fill_(tile.hidden[:, None], -torch.inf)
    return scores


class _Tiled(torch.autograd.Function):
    """q is [m, R, group, d]; k and v are [N, m, width]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(*q.shape[:3], v.shape[-1])
        total = q.new_zeros(*q.shape[:3], 1)
        peak = torch.full_like(total, torch.finfo(q.dtype).min)
        for tile in tiles:
            at = slice(None), tile.queries
            scores = _scores(q, _of_keys(k, tile), tile)
            new_peak = torch.maximum(peak[at], scores.amax(-1, keepdim=True))
            shrink = (peak[at] - new_peak).exp()
            weights = exp_(scores.sub_(new_peak))
            total[at].mul_(shrink).add_(weights.sum(-1, keepdim=True))
            out[at].mul_(shrink).add_((weights.flatten(1, 2) @ _of_keys(v, tile)).view_as(out[at]))
            peak[at] = new_peak
        out /= total
        lse = (peak + total.log()).squeeze(-1)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.tiles = tiles
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, lse = ctx.saved_tensors
        d_out = d_out.contiguous()
        baseline = ((d_out * out).sum(-1) - d_lse)[..., None]
        d_q, d_k, d_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for tile in ctx.tiles:
            at, keys = (slice(None), tile.queries), _of_keys(k, tile)
            weights = exp_(_scores(q, keys, tile).sub_(lse[at][..., None])).flatten(1, 2)
            upstream = d_out[at].flatten(1, 2)
            _add_to_keys(d_v, tile, weights.mT @ upstream)
            d_scores = (upstream @ _of_keys(v, tile).mT).sub_(baseline[at].flatten(1, 2)).mul_(weights)
            d_q[at] += (d_scores @ keys).view_as(d_q[at])
            _add_to_keys(d_k, tile, d_scores.mT @ q[at].flatten(1, 2))
        return d_q, d_k, d_v, None


def merge_chain(
    out: Tensor, lse: Tensor, q: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]
) -> Tensor:
    """Extend an attention result by entries [R, m, width] that each belong to one query alone."""
    by_key_head = keys[0].shape[1], -1
    q = widen(q).unflatten(1, by_key_head)
    scores = [(q * widen(k)[:, :, None]).sum(-1) for k in keys]
    shares = torch.stack([lse.unflatten(1, by_key_head), *scores]).softmax(0)[..., None]
    merged = shares[0] * out.unflatten(1, by_key_head)
    for share, v in zip(shares[1:], values, strict=True):
        merged = merged + share * v[:, :, None]
    return merged.flatten(1, 2)
