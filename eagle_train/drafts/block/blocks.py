"""Which blocks of a packed batch are computed, and how long each is. All of it is worked out on the host.

M is the number of slots in all blocks, and D those whose drafts are wanted.
"""

import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.packing import PackedBatch
from eagle_train.ops.attention import widen
from eagle_train.ops.devices import queued_on
from eagle_train.ops.loss import Targets, TargetsOf
from eagle_train.records import Hyperparameters

MOST_ANCHORS = 1024
"""In one reply, so that a very long one takes no more memory than a micro-batch of short ones."""
DECAYED_STEPS = 6
"""In a block of more than seven drafts, the last counts as much as the seventh would."""

Integers = NDArray[np.int64]


def _on(device: torch.device, *arrays: NDArray[np.generic]) -> list[Tensor]:
    return [queued_on(device, torch.from_numpy(array)) for array in arrays]


@dataclass(frozen=True)
class Blocks:
    """Their slots lie end to end, without padding."""

    counts: dict[int, int]
    """How many blocks there are of each size, from the smallest."""
    anchors: Tensor
    """[M] for each slot, the live row whose token is its block's anchor."""
    slots: Tensor
    """[M] each slot's place in its block."""
    places: Tensor
    """[M] where each slot is once the blocks are sorted by size."""
    wanted: Tensor
    """[D] indices among the M. The last layer needs only keys and values of the others."""

    @classmethod
    def of(cls, anchors: Integers, sizes: Integers, wanted: Integers, device: torch.device) -> "Blocks":
        block, slots = (np.arange(sizes.max()) < sizes[:, None]).nonzero()
        places = sizes[block].argsort(kind="stable").argsort()
        counts = dict(sorted(Counter(sizes.tolist()).items()))
        return cls(counts, *_on(device, anchors[block], slots, places, wanted))

    @classmethod
    def whole(cls, anchors: Integers, k: int, idle_slots: int, device: torch.device) -> "Blocks":
        """Each has k drafts, and all are wanted."""
        size = k + idle_slots
        wanted = np.arange(len(anchors) * size).reshape(-1, size)[:, idle_slots:].flatten()
        return cls.of(anchors, np.full_like(anchors, size), wanted, device)

    def by_size(self, x: Tensor, places: Tensor) -> list[Tensor]:
        """[places, heads, width] -> [blocks, heads, size, width] for each size, with zeros at the other places.

        They are in at least float32, and are copies: a view that is kept for a gradient would keep all the others.
        """
        whole = x.new_zeros(len(self.places), *x.shape[1:]).index_put_((places,), x)
        parts, dtype = whole.split([size * count for size, count in self.counts.items()]), widen(x[:0]).dtype
        return [
            part.unflatten(0, (-1, size))
            .transpose(1, 2)
            .to(dtype, copy=True, memory_format=torch.contiguous_format)
            for part, size in zip(parts, self.counts, strict=True)
        ]


@dataclass(frozen=True)
class Labelled:
    """The drafts that lie within their replies, which are those wanted in training."""

    rows_on_host: Integers
    steps: Tensor
    """[D] which draft of its round each is, from 0."""
    rows: Tensor
    """[D] the live row that has its label, its teacher, and the token before it."""
    weights: Tensor
    """[D] for how many of its reply's positions its anchor stands."""

    def targets(self, targets_of: TargetsOf, drafts: slice | Tensor) -> Targets:
        """Neighbouring blocks have drafts of the same rows, and the teacher is asked once for each."""
        distinct, which = _on(self.rows.device, *np.unique(self.rows_on_host[drafts], return_inverse=True))
        return targets_of(distinct).at(which)


def draft_shares(spec: BlockSpec, hyper: Hyperparameters) -> NDArray[np.float64]:
    """For each draft, the share of blocks that are long enough to have it.

    Late drafts matter less, as a round seldom reaches them. Leaving them out of some blocks weighs them down
    at less cost than a weight would. And since a slot sees the later ones, it trains the draft for every k.
    """
    return hyper.block_decay ** np.linspace(0, min(spec.drafts - 1, DECAYED_STEPS), spec.drafts)


def anchor_count(rows: int, hyper: Hyperparameters) -> int:
    return min(max(1, round(hyper.anchors * rows)), MOST_ANCHORS)


def drawn(
    key: str, rows: int, draw: int, spec: BlockSpec, hyper: Hyperparameters
) -> tuple[Integers, Integers]:
    """One reply's anchors among its live rows, ascending, and the drafts in each one's block.

    They do not depend on the other samples. So they are the same however a step is shared out, and after a resume.
    """
    generator = np.random.default_rng([zlib.crc32(key.encode()), draw % 2**64])
    count = anchor_count(rows, hyper)
    evenly = (generator.permutation(count) + generator.random()) / count
    anchors = np.sort(generator.choice(rows, count, replace=False))
    return anchors, (evenly[:, None] < draft_shares(spec, hyper)).sum(1)


def to_train(batch: PackedBatch, spec: BlockSpec, hyper: Hyperparameters) -> tuple[Blocks, Labelled]:
    """A block keeps its slots past its reply's end, as the engine's does."""
    each = [
        drawn(key, rows, batch.draw, spec, hyper) for key, rows in zip(batch.keys, batch.lengths, strict=True)
    ]
    counts = [len(anchors) for anchors, _ in each]
    lengths, ends = (np.repeat(x, counts) for x in (batch.lengths, np.cumsum(batch.lengths)))
    anchors, drafts = map(np.concatenate, zip(*each, strict=True))
    anchors += ends - lengths
    sizes, device = drafts + spec.idle_slots, batch.live.device
    block, steps = (np.arange(spec.drafts) < np.minimum(drafts, ends - anchors)[:, None]).nonzero()
    slots = (sizes.cumsum() - drafts)[block] + steps
    weights = (lengths / np.repeat(counts, counts))[block]
    rows = anchors[block] + steps
    labelled = Labelled(rows, *_on(device, steps, rows, weights))
    return Blocks.of(anchors, sizes, slots, device), labelled
