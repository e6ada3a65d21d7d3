"""All that defines a block draft, apart from its weights.

The anchor is the newest token. A block is the anchor and some mask tokens, each in a slot.
"""

from dataclasses import dataclass

from eagle_train.drafts.base import HeadSpec

SHORTEST_WINDOW = 17
"""So that the last of 16 slots still sees the context."""


@dataclass(frozen=True, kw_only=True)
class BlockSpec(HeadSpec):
    block_size: int
    """The slots of the longest block that it is trained on."""
    mask_token_id: int
    sample_from_anchor: bool
    """Each slot predicts the next position. Otherwise each predicts its own, and the anchor's gives no draft."""
    sliding_layers: tuple[int, ...] = ()
    """The layers that keep to `sliding_window`, measured from each slot."""
    causal_layers: tuple[int, ...] = ()
    """The layers in which a slot sees no later slot."""
    own_mask: bool = False
    """The parameter `mask_embedding` replaces the mask token's row."""
    markov_rank: int = 0
    """0 without a Markov head."""
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    @property
    def idle_slots(self) -> int:
        """Those of a block that give no draft."""
        return int(not self.sample_from_anchor)

    @property
    def drafts(self) -> int:
        """The largest k that it is trained for."""
        return self.block_size - self.idle_slots

    @property
    def shortest_window(self) -> int:
        return max(SHORTEST_WINDOW, self.block_size + 1)

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.sliding_layers else None


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(BlockSpec):
    kind = "dflash"


@dataclass(frozen=True, kw_only=True)
class DSparkSpec(BlockSpec):
    kind = "dspark"
