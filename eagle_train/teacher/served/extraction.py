"""Requests to extraction servers: room for their files, and the way from a file to Features."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from eagle_train.records import Features, Sample, Skip
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.interface import NOT_FINITE, features_of, finite
from eagle_train.teacher.jobs import Job
from eagle_train.teacher.served.completions import Completion, complete
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.pool import ByteBudget
from eagle_train.teacher.served.prefixes import Claim, Prefixes
from eagle_train.teacher.served.preflight import Columns
from eagle_train.teacher.served.probe import Probed
from eagle_train.teacher.served.states import NO_FILE, take


@dataclass(frozen=True, eq=False)
class Arrival:
    """A sample's states as the server wrote them, from `claim.skipped` on."""

    sample: Sample
    states: Tensor
    columns: Columns
    claim: Claim


@dataclass(frozen=True)
class Orphan:
    """A sample whose states skipped a prefix that then never came."""

    sample: Sample


@dataclass(frozen=True)
class Extraction:
    """One pass over some requests."""

    tensors: TargetTensors
    columns: Mapping[Server, Columns]
    budget: ByteBudget
    top_only: bool
    prefixes: Prefixes

    def ask(
        self, probed: Probed, job: Job, held: ExitStack, sample: Sample | None = None, **options: Any
    ) -> Generator[Completion | Arrival, None, None]:
        """The server's answer, then the states of `sample`, or else of that answer. Runs in a worker."""
        # The last prompt row has the first final state.
        most = len(sample.prompt if sample else job.prompt) - 1
        claim, arrival = self.prefixes.claim(job.prompt, most * probed.can_skip), None
        try:
            tokens = len(job.prompt) + job.max_tokens
            held.enter_context(self.budget.hold(probed.file_bytes(tokens, claim.skipped)))
            completion = complete(probed.server, job, with_states=not sample, skip=claim.skipped, **options)
            yield completion
            sample = sample or completion.sample
            file = completion.states and take(completion.states, sample.tokens[:-1], claim.skipped)
            if not file or not probed.states:
                raise Fault(NO_FILE)
            if file.states.shape[1:] != probed.states.states.shape[1:] or file.layers != probed.states.layers:
                raise Fault("the server's states have other layers than at the start")
            yield (arrival := Arrival(sample, file.states, self.columns[probed.server], claim))
        finally:
            if arrival is None:
                claim.failed = True

    def joined(
        self, results: Iterable[Sample | Skip | Arrival]
    ) -> Iterator[Sample | Features | Skip | Orphan]:
        """Turn arrivals into Features, each once its prefix is here. No worker waits for that."""
        waiting: list[Arrival] = []

        def ready() -> Iterator[Features | Skip | Orphan]:
            while arrival := next((each for each in waiting if each.claim.ready), None):
                waiting.remove(arrival)
                yield self._features(arrival)

        for result in results:
            if isinstance(result, Arrival):
                waiting.append(result)
            else:
                yield result
            yield from ready()
        yield from ready()

    def _features(self, arrival: Arrival) -> Features | Skip | Orphan:
        sample, states, columns, final = arrival.sample, arrival.states, arrival.columns, None
        if columns.final is not None and not self.top_only:
            final = self.tensors.normed(states[-len(sample.reply) :, columns.final])
        own = features_of(sample, states[:, columns.aux].flatten(1), final, self.tensors)
        if not finite(own):
            arrival.claim.failed = True
            return Skip(sample.key, NOT_FINITE, permanent=False)
        return arrival.claim.fulfil(own) or Orphan(sample)
