"""Read and pack this rank's samples, ahead of the loop."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from eagle_train.head.spec import HeadSpec
from eagle_train.records import Features
from eagle_train.store.features import FeatureStore
from eagle_train.training.engine import Engine, MicroBatch
from eagle_train.training.packing import pack
from eagle_train.training.schedule import Item, share


def _filler(spec: HeadSpec) -> Features:
    """For a rank with nothing to do. It must still give every parameter a gradient, or the others hang."""
    ids = torch.zeros(3, dtype=torch.long)
    return Features("", ids, 1, (torch.ones(2, spec.aux_width),), ids[:2, None], torch.zeros(2, 1))


def load_batches(
    store: FeatureStore, steps: Sequence[list[Item]], engine: Engine, micro_batch_tokens: int
) -> Iterator[MicroBatch]:
    """This rank's micro-batches, step after step. Two are in memory at a time, as a step may not fit."""

    def assemble(samples: list[Features], scale: float, last: bool) -> MicroBatch:
        batch = pack(samples or [_filler(engine.objective.head.spec)]).to(engine.device)
        return MicroBatch(batch, scale * bool(samples), last)

    # Reading only maps files. The thread's packing is what touches the disk.
    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[MicroBatch]] = deque()
        for step in steps:
            store.release()
            own = share(step, engine.ranks, micro_batch_tokens)[engine.rank]
            scale = 1 / sum(item.supervised for item in step)
            for number, items in enumerate(own, 1):
                samples = [store.read(item.key) for item in items]
                ahead.append(thread.submit(assemble, samples, scale, number == len(own)))
                if len(ahead) > 1:
                    yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
