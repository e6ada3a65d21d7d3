"""A block draft at serving time: a cache of the context, one pass a round, and drafts as a chain or a tree."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from eagle_train.drafts.base import Drafts
from eagle_train.drafts.block.network import Layer, Network
from eagle_train.drafts.drafting import Cache, Picker, Tree
from eagle_train.ops.devices import without_cudnn


class BlockDrafter:
    def __init__(self, head: Network, k: int) -> None:
        self.head, self.picker, self.device = head, Picker(head), head.fc.weight.device
        self.caches = [Cache() for _ in head.stack]
        self.slots = torch.arange(k + head.spec.idle_slots, device=self.device)
        self.length = 0

    @without_cudnn()
    def _attend(self, layer: Layer, cache: Cache, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The block's own entries lie after the context's, until the next round overwrites them."""
        cache.add(k, v)
        start = max(0, self.length - (layer.window or self.length))
        keys = torch.arange(start, cache.length, device=self.device)
        seen = layer.sees(self.length + self.slots[:, None] - keys)
        q, k, v = (x.transpose(0, 1) for x in (q, *cache.entries(start)))
        cache.length = self.length
        # The heads that share keys go as more queries, so that the keys are not copied for each.
        grouped, seen = q.reshape(len(k), -1, q.shape[-1]), seen.repeat(len(q) // len(k), 1)
        out = scaled_dot_product_attention(grouped[None], k[None], v[None], seen, scale=1.0)
        return out.reshape(len(q), len(self.slots), -1).transpose(0, 1)

    def _round(self, aux: Tensor, following: list[int]) -> tuple[Tensor, Tensor]:
        """The anchor [1], and the logits [k, 1, Vd] before the Markov head."""
        head, context = self.head, self.head.context(aux.to(self.device))
        positions = torch.arange(self.length, self.length + len(context), device=self.device)
        self.length += len(context)
        attends = []
        for layer, cache in zip(head.stack, self.caches, strict=True):
            cache.add(*layer.self_attn.entries(context, positions))
            attends.append(partial(self._attend, layer, cache))
        anchors = torch.full_like(self.slots, following[-1])
        states = head.states(anchors, self.slots, self.length + self.slots, attends)
        return anchors[:1], head.lm_head(states[head.spec.idle_slots :])[:, None]

    def chain(
        self,
        aux: Tensor,
        following: list[int],
        depth: int,
        temperature: float | None,
        generator: torch.Generator,
    ) -> Drafts:
        anchor, slots = self._round(aux, following)
        tokens, drawn_from = [anchor], {}
        for step in range(depth):
            logits = self.picker.usable(self.head.after(tokens[-1], slots[step]))
            token, distribution = self.picker.pick(logits, temperature, generator)
            tokens.append(token)
            if distribution is not None:
                drawn_from[step] = distribution
        return Drafts(torch.cat(tokens).tolist(), list(range(-1, depth)), drawn_from)

    def tree(self, aux: Tensor, following: list[int], depth: int, size: int) -> Drafts:
        """The nodes of one depth share a slot, and differ by the Markov head alone."""
        (tokens, slots), tree = self._round(aux, following), Tree(self.picker, following[-1], size)
        for logits in slots[:depth]:
            tokens, _ = tree.grow(self.picker.usable(self.head.after(tokens, logits.expand(len(tokens), -1))))
        return tree.pruned()
