"""Requests to extraction servers: room for their files, and the way from a file to Features."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor

from eagle_train.records import Features, Sample, Sampling, Skip
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.interface import NOT_FINITE, features_of, finite
from eagle_train.teacher.jobs import TOO_LONG, Job
from eagle_train.teacher.served.attempt import on_giving_up
from eagle_train.teacher.served.budget import ByteBudget
from eagle_train.teacher.served.completions import complete
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.prefixes import Claim, Prefixes
from eagle_train.teacher.served.preflight import Columns
from eagle_train.teacher.served.probe import Probed
from eagle_train.teacher.served.states import Place, take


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

    def generate(self, probed: Probed, job: Job, top: int, held: ExitStack) -> Iterator[Sample | Arrival]:
        """A reply, and then its states. Runs in a worker."""
        with self._claim(probed, job, len(job.prompt), held) as claim:
            completion = complete(probed.server, job, top=top, with_states=True, skip=claim.skipped)
            yield completion.checked(self.tensors.spec.vocab_size)
            yield self._arrival(probed, completion.sample, completion.states, claim)

    def prefill(self, probed: Probed, sample: Sample, held: ExitStack) -> Iterator[Skip | Arrival]:
        """The states of a reply that came without them. Runs in a worker."""
        if len(sample.tokens) > probed.context:
            yield Skip(sample.key, TOO_LONG)
            return
        job = Job(sample.key, sample.tokens[:-1], Sampling(temperature=0.0), 1, 0)
        with self._claim(probed, job, len(sample.prompt), held) as claim:
            completion = complete(probed.server, job, skip=claim.skipped)
            yield self._arrival(probed, sample, completion.states, claim)

    @contextmanager
    def _claim(self, probed: Probed, job: Job, prompt_length: int, held: ExitStack) -> Iterator[Claim]:
        """Settle which prefix the request skips, and wait for room for the rest of its states."""
        # The last prompt row has the first final state.
        claim = self.prefixes.claim(job.prompt, prompt_length - 1 if probed.can_skip else 0)
        try:
            on_giving_up(claim.fail)
            size = probed.file_bytes(len(job.prompt) + job.max_tokens, claim.skipped)
            held.enter_context(self.budget.hold(size))
            yield claim
        except BaseException:
            claim.fail()
            raise

    def _arrival(self, probed: Probed, sample: Sample, place: Place | None, claim: Claim) -> Arrival:
        file, first = take(place, sample.tokens[:-1], claim.skipped), probed.states
        if not first or file.states.shape[1:] != first.states.shape[1:] or file.layers != first.layers:
            raise Fault("the server's states have other layers than at the start")
        return Arrival(sample, file.states, self.columns[probed.server], claim)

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
            arrival.claim.fail()
            return Skip(sample.key, NOT_FINITE, permanent=False)
        return arrival.claim.fulfil(own) or Orphan(sample)
