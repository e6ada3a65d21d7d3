"""What every teacher offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.jobs import Renderer

if TYPE_CHECKING:
    from eagle_train.teacher.served.speculation import Contestant

Needs = Literal["replies", "states", "both"]
NOT_FINITE = "the target's states are not finite"


class Teacher(ABC):
    """Its attributes say what it can do, so that no caller needs to know its class."""

    mode: str
    """How it captures states, for the report."""
    unchecked = ""
    """The checks of its servers that could not run."""
    thread_safe = False
    """Whether several threads may capture at once."""
    renderer: Renderer | None = None
    """Its own way to render prompts, where that is not the target's tokenizer."""
    contestants: "Sequence[Contestant]" = ()
    """Its servers that extract no states, and so can be timed."""

    @abstractmethod
    def generate(self, requests: Iterable[Request]) -> Iterator[Sample | Features | Skip]:
        """A Sample or a Skip for each request, in any order. Features follow a Sample where they came with it."""

    @abstractmethod
    def capture(self, samples: Iterable[Sample]) -> Iterator[Features | Skip]:
        """States by prefill, for replies that came without them."""

    def check_context(self, requests: Iterable[Request]) -> None:  # noqa: B027 (optional)
        """On a sample of the traffic: refuse now if its own context is too short for most of it."""

    def check_room(self, tokens: int) -> None:  # noqa: B027 (optional)
        """Refuse now if the files that it writes for a sample of this length would break the disk cap."""


class NoStates(InputError):
    """No server extracts states, and the target does not fit here."""


def finite(features: Features) -> bool:
    tensors = [*features.aux_rows(0, len(features.tokens)), features.final, features.log_norm]
    return all(bool(tensor.isfinite().all()) for tensor in tensors if tensor is not None)


def features_of(sample: Sample, aux: Tensor, final: Tensor | None, target: TargetTensors) -> Features:
    """`final` is normed, one row for each reply token. Without it the teacher is the sample's top
    log-probabilities, or else the reply itself."""
    if sample.top:
        ids, logprobs = torch.tensor(sample.top.ids), torch.tensor(sample.top.logprobs)
    else:
        ids, logprobs = torch.tensor(sample.reply)[:, None], torch.zeros(len(sample.reply), 1)
    log_norm = None
    if final is not None and sample.top:
        ids, logprobs = ids[:, :1], logprobs[:, :1]
        log_norm = target.normaliser(final, ids, logprobs)
    elif final is not None:
        ids, logprobs, log_norm = target.summarise(final)
    tokens = torch.tensor(sample.tokens)
    return Features(sample.key, tokens, len(sample.prompt), (aux,), ids, logprobs, final, log_norm)
