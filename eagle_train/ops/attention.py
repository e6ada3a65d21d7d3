"""Attention over fixed keys that also returns its log-sum-exp, and the merge with a draft's own chain."""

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
    out, lse = _Tiled.apply(grouped, widen(k).transpose(0, 1), widen(v).transpose(0, 1), visibility.tiles)
    return out.transpose(0, 1).reshape(rows, heads, -1), lse.transpose(0, 1).reshape(rows, heads)


def _scores(q: Tensor, k: Tensor, tile: Tile) -> Tensor:
    """[m, queries, group, keys]."""
    block = q[:, tile.queries]
    scores = (block.flatten(1, 2) @ k[:, tile.keys].mT).unflatten(1, block.shape[1:3])
    return scores if tile.hidden is None else scores.masked_fill_(tile.hidden[:, None], -torch.inf)


class _Tiled(torch.autograd.Function):
    """q is [m, R, group, d]; k and v are [m, N, width]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Tile]) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(*q.shape[:3], v.shape[-1])
        total = q.new_zeros(*q.shape[:3], 1)
        peak = torch.full_like(total, torch.finfo(q.dtype).min)
        for tile in tiles:
            at = slice(None), tile.queries
            scores = _scores(q, k, tile)
            new_peak = torch.maximum(peak[at], scores.amax(-1, keepdim=True))
            shrink = (peak[at] - new_peak).exp()
            weights = scores.sub_(new_peak).exp_()
            total[at].mul_(shrink).add_(weights.sum(-1, keepdim=True))
            out[at].mul_(shrink).add_((weights.flatten(1, 2) @ v[:, tile.keys]).view_as(out[at]))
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
            at = slice(None), tile.queries
            weights = _scores(q, k, tile).sub_(lse[at][..., None]).exp_().flatten(1, 2)
            upstream = d_out[at].flatten(1, 2)
            d_v[:, tile.keys] += weights.mT @ upstream
            d_scores = (upstream @ v[:, tile.keys].mT).sub_(baseline[at].flatten(1, 2)).mul_(weights)
            d_q[at] += (d_scores @ k[:, tile.keys]).view_as(d_q[at])
            d_k[:, tile.keys] += d_scores.mT @ q[at].flatten(1, 2)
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
