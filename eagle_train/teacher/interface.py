"""What every teacher offers."""

from collections.abc import Iterable, Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.target.tensors import TargetTensors

Needs = Literal["replies", "states", "both"]
NOT_FINITE = "the target's states are not finite"


class Teacher(Protocol):
    @property
    def mode(self) -> str:
        """How it captures states, for the report."""

    def generate(self, requests: Iterable[Request]) -> Iterator[Sample | Features | Skip]:
        """A Sample or a Skip for each request, in any order. Features follow a Sample where they came with it."""

    def capture(self, samples: Iterable[Sample]) -> Iterator[Features | Skip]:
        """States by prefill, for replies that came without them."""


def finite(features: Features) -> bool:
    tensors = [*features.aux_rows(0, len(features.tokens)), features.final, features.log_norm]
    return all(bool(tensor.isfinite().all()) for tensor in tensors if tensor is not None)


def features_of(sample: Sample, aux: Tensor, final: Tensor | None, target: TargetTensors) -> Features:
    """`final` is normed, one row for each reply token. Without it the teacher is the sample's top
    log-probabilities, or else the reply itself."""
    head = sample.key, torch.tensor(sample.tokens), len(sample.prompt), (aux,)
    if final is not None and sample.top:
        ids, logprobs = torch.tensor(sample.top.ids)[:, :1], torch.tensor(sample.top.logprobs)[:, :1]
        return Features(*head, ids, logprobs, final, target.normaliser(final, ids, logprobs))
    if final is not None:
        ids, logprobs, log_norm = target.summarise(final)
        return Features(*head, ids, logprobs, final, log_norm)
    if sample.top:
        return Features(*head, torch.tensor(sample.top.ids), torch.tensor(sample.top.logprobs))
    return Features(*head, torch.tensor(sample.reply)[:, None], torch.zeros(len(sample.reply), 1))
