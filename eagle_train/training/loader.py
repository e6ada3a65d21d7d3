"""Fetch and pack this rank's samples, ahead of the loop."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import torch

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.packing import pack
from eagle_train.records import Features
from eagle_train.training.backend import Backend, MicroBatch
from eagle_train.training.costs import Costs
from eagle_train.training.noise import add_noise
from eagle_train.training.schedule import Schedule
from eagle_train.training.sharing import share


class StateSource(Protocol):
    ahead: int
    """How many micro-batches to prepare while one is trained on."""

    def start(self, keys: Sequence[str]) -> Callable[[], list[Features]]:
        """Quick. The function that it returns does the slow part, in another thread."""


def _filler(spec: HeadSpec) -> Features:
    """For a rank with nothing to do. It must still give every parameter a gradient, or the others hang."""
    ids = torch.zeros(3, dtype=torch.long)
    return Features("", ids, 1, (torch.ones(2, spec.aux_width),), ids[:2, None], torch.zeros(2, 1))


def load_batches(
    source: StateSource, steps: Schedule, done: int, backend: Backend, micro_batch_tokens: int
) -> Generator[MicroBatch, None, None]:
    """This rank's micro-batches, after `done` steps. Only a few are in memory, as a whole step may not fit."""
    spec, hyper = backend.objective.head.spec, backend.hyper
    costs = Costs(backend.objective.head, hyper)

    def assemble(fetch: Callable[[], list[Features]], number: int, scale: float, last: bool) -> MicroBatch:
        samples = fetch()
        batch = replace(
            pack(samples or [_filler(spec)], backend.device), draw=hyper.seed * len(steps) + number
        )
        if hyper.noise:
            add_noise(batch, len(spec.aux_layers), hyper.noise, batch.draw)
        return MicroBatch(batch, scale * bool(samples), last)

    with ThreadPoolExecutor(source.ahead) as threads:
        ahead: deque[Future[MicroBatch]] = deque()
        for number in range(done, len(steps)):
            step = steps[number]
            own = share(step, backend.ranks, micro_batch_tokens, costs)[backend.rank]
            scale = 1 / int(step.supervised.sum())
            for count, rows in enumerate(own, 1):
                fetch = source.start(step[rows].hex_keys())
                ahead.append(threads.submit(assemble, fetch, number, scale, count == len(own)))
                if len(ahead) > source.ahead:
                    yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
