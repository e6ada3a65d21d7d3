"""Read and pack this rank's samples, one step ahead of the loop."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from eagle_train.head.spec import HeadSpec
from eagle_train.records import Features
from eagle_train.store.features import FeatureStore
from eagle_train.training.engine import Engine
from eagle_train.training.packing import PackedBatch, pack
from eagle_train.training.schedule import Item, share


def _filler(spec: HeadSpec) -> Features:
    """For a rank with nothing to do. It must still give every parameter a gradient, or the others hang."""
    ids = torch.zeros(3, dtype=torch.long)
    return Features("", ids, 1, (torch.ones(2, spec.aux_width),), ids[:2, None], torch.zeros(2, 1))


def load_steps(
    store: FeatureStore, steps: Sequence[list[Item]], engine: Engine, micro_batch_tokens: int
) -> Iterator[list[tuple[PackedBatch, float]]]:
    """Each step's micro-batches, with the scale that makes the loss a mean over the whole step's tokens."""
    filler = pack([_filler(engine.objective.head.spec)])

    def assemble(samples: list[list[Features]]) -> list[PackedBatch]:
        return [(pack(members) if members else filler).to(engine.device) for members in samples]

    def own(step: list[Item]) -> list[list[Features]]:
        return [
            [store.read(item.key) for item in batch]
            for batch in share(step, engine.ranks, micro_batch_tokens)[engine.rank]
        ]

    # Reading only maps files. The thread's packing is what touches the disk.
    with ThreadPoolExecutor(1) as thread:
        ahead = (thread.submit(assemble, own(step)) for step in steps)
        coming = next(ahead, None)
        for step in steps:
            assert coming is not None
            batches, coming = coming.result(), next(ahead, None)
            scale = 1 / sum(item.supervised for item in step)
            yield [(batch, scale if batch.keys != filler.keys else 0.0) for batch in batches]
