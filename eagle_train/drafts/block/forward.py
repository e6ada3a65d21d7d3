"""Run many blocks at once over a packed batch: each sees its own sample's context below its anchor, and itself."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from eagle_train.drafts.block.blocks import Blocks
from eagle_train.drafts.block.network import ALL, Layer, Network
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.packing import PackedBatch
from eagle_train.ops.attention import Attention
from eagle_train.ops.chunks import in_chunks
from eagle_train.ops.visibility import Visibility

CONTEXT_CHUNK = 8192
"""Above this many rows, the context is projected in chunks, and only one layer's keys and values exist at a time.
It and each layer are computed again for the gradients."""
MOST_KEPT = 1 << 30
"""So is each layer where the slots' MLP values, in all layers together, would be more than this."""


def most_slots_kept(spec: BlockSpec) -> int:
    return MOST_KEPT // (spec.num_hidden_layers * spec.intermediate_size)


def _within_blocks(layer: Layer, lse: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """For blocks of one size: the share of each slot's attention that goes to the context, and what the rest gives."""
    place, by_key_head = torch.arange(k.shape[2], device=k.device), (*k.shape[:2], -1)
    scores = (q.reshape(*by_key_head, q.shape[-1]) @ k.mT).view(*q.shape[:3], -1)
    scores = scores.masked_fill(~layer.sees(place[:, None] - place), -torch.inf)
    share, weights = torch.cat([lse, scores], -1).softmax(-1).tensor_split([1], -1)
    within = (weights.reshape(*by_key_head, len(place)) @ v).view(*q.shape[:3], -1)
    return share.transpose(1, 2).flatten(0, 1), within.transpose(1, 2).flatten(0, 1)


def _with_own_block(
    out: Tensor, lse: Tensor, own: Sequence[Tensor], blocks: Blocks, asking: Tensor, layer: Layer
) -> Tensor:
    """Extend the attention over the context by the slots' `own` queries, from the places `asking`, keys and values."""
    places = asking, asking, blocks.places, blocks.places
    groups = map(blocks.by_size, (lse[..., None], *own), places)
    parts = zip(*map(partial(_within_blocks, layer), *groups), strict=True)
    share, within = (torch.cat(each).index_select(0, asking) for each in parts)
    return torch.addcmul(within, share, out)


def over(head: Network, batch: PackedBatch, kernel: Attention) -> Callable[[Blocks], Tensor]:
    """A function from blocks of this batch to [D, H], the output layer's input for each wanted slot."""
    long = len(batch.aux) > CONTEXT_CHUNK
    if long:
        parameters = [head.fc.weight, head.hidden_norm.weight]
        (context,) = in_chunks(lambda aux: (head.context(aux),), [batch.aux], parameters, CONTEXT_CHUNK)
    else:
        context = head.context(batch.aux)

    def states(blocks: Blocks) -> Tensor:
        # A live row has the state just before the anchor, and the anchor as its token.
        rows, ahead = batch.live[blocks.anchors], blocks.slots + 1

        @cache
        def view(window: int | None, last: bool) -> tuple[Visibility, Tensor]:
            at = blocks.wanted if last else ALL
            return Visibility(rows[at], batch.ends, batch.positions, window, ahead[at]), blocks.places[at]

        def attend(layer: Layer, *own: Tensor) -> Tensor:
            visibility, asking = view(layer.window, layer is head.stack[-1])
            out, lse = kernel(own[0], *layer.self_attn.entries(context, batch.positions), visibility)
            return _with_own_block(out, lse, own, blocks, asking, layer)

        attends, positions = [partial(attend, layer) for layer in head.stack], batch.positions[rows] + ahead
        again = long or len(rows) > most_slots_kept(head.spec)
        return head.states(batch.tokens[rows], blocks.slots, positions, attends, again, blocks.wanted)

    return states
