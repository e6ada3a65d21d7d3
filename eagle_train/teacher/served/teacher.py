"""Replies from vLLM servers, and states in whichever way they allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Sampling, Skip
from eagle_train.target.model import TargetUnavailable
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.teacher.interface import NOT_FINITE, Needs, features_of, finite
from eagle_train.teacher.jobs import TOO_LONG, Job, Planner
from eagle_train.teacher.served import preflight
from eagle_train.teacher.served.completions import Completion, complete
from eagle_train.teacher.served.http import Fault, Server, Unreachable
from eagle_train.teacher.served.pool import ByteBudget, run_all
from eagle_train.teacher.served.probe import Probed
from eagle_train.teacher.served.states import NO_FILE, take

TOP_LOGPROBS = 20
Raw = tuple[Sample, Tensor, preflight.Columns]
"""A sample's states as the server wrote them."""


class NoStates(InputError):
    """No server extracts states, and the target does not fit here."""


class ServedTeacher:
    def __init__(
        self,
        recipe: Recipe,
        tensors: TargetTensors,
        layers: tuple[int, ...],
        fleet: Sequence[Probed],
        needs: Needs,
    ) -> None:
        """Runs the preflight."""
        self.recipe, self.tensors = recipe, tensors
        self.fleet = {probed.server: probed for probed in fleet}
        self._context = min(probed.context for probed in fleet)
        self._budget = ByteBudget(recipe.server.in_flight_gb * 1e9)
        preflight.check_tokenizers(fleet, recipe, tensors)
        self._columns = {
            p.server: preflight.check_states(p, recipe, tensors, layers) for p in fleet if p.states
        }
        plain = [probed.server for probed in fleet if not probed.states]
        self.method = recipe.server.capture
        if self.method == "auto":
            self.method = "transformers" if not self._columns else "prefill" if plain else "inline"
        if self.method == "inline" and needs == "states":
            self.method = "prefill"
        if self.method != "transformers" and not self._columns:
            raise InputError(
                f"server.capture={self.method} needs an extraction server, and none was given",
                preflight.START_FROM_PLAN,
            )
        self._generators = list(self._columns) if self.method == "inline" or not plain else plain
        self._embedded = self._load(layers) if self.method == "transformers" and needs != "replies" else None
        self.top_only = False
        if needs != "replies":
            self._check_plain_servers(plain)
        no_final = (
            any(c.final is None for c in self._columns.values())
            if self._columns
            else not tensors.spec.emits_final_state
        )
        self.top_only = bool(recipe.server.top_logprobs) or (no_final and not self._embedded)
        if self.top_only:
            log.warning(
                "The teacher is each reply's top %d log-probabilities, not the final state; logged replies are "
                "hard labels. Without a final state, logits are not rebuilt to check the server.",
                TOP_LOGPROBS,
            )

    @property
    def mode(self) -> str:
        ways = {
            "inline": "vLLM, with generation",
            "prefill": "vLLM, by prefill",
            "transformers": "transformers, by prefill",
        }
        return ways[self.method] + (f", with top-{TOP_LOGPROBS} log-probabilities" if self.top_only else "")

    def _load(self, layers: tuple[int, ...]) -> EmbeddedTeacher:
        try:
            return EmbeddedTeacher(self.recipe, self.tensors, layers)
        except TargetUnavailable as error:
            fix = "Add a --server that extracts states: `eagle-train plan` prints its command."
            raise NoStates(
                f"No server emits states, and the target cannot run here. {error.cause}", fix
            ) from error

    def _check_plain_servers(self, plain: list[Server]) -> None:
        for server in plain:
            sample = self.fleet[server].sample
            for features in self.capture([sample]):
                if isinstance(features, Features) and features.final is not None:
                    preflight.check_top_tokens(server.url, sample, features.final, self.tensors)

    def plan(self, server: Server, request: Request) -> Job | Sample | Skip:
        return Planner(
            self.fleet[server].renderer, self.recipe.generate, self.tensors.spec, self._context
        ).plan(request)

    def check_context(self, requests: list[Request]) -> None:
        """The last part of the preflight, on a sample of the traffic."""
        results = self._run(
            self._generators, requests, lambda server, request, held: iter([self.plan(server, request)])
        )
        too_long = sum(isinstance(result, Skip) and result.reason == TOO_LONG for result in results)
        preflight.check_context(too_long, len(requests), self._context, self.recipe)

    def generate(
        self, requests: Iterable[Request], servers: list[Server] | None = None
    ) -> Iterator[Sample | Features | Skip]:
        for result in self._run(servers or self._generators, requests, self._answer):
            if not isinstance(result, tuple):
                yield result
            elif isinstance(features := self._features(result), Features):
                yield features

    def capture(self, samples: Iterable[Sample]) -> Iterator[Features | Skip]:
        if self._embedded:
            yield from self._embedded.capture(samples, top_only=self.top_only)
            return
        for result in self._run(list(self._columns), samples, self._prefill):
            yield self._features(result) if isinstance(result, tuple) else result

    def _run(
        self, servers: list[Server], items: Iterable[Any], work: Callable[..., Iterator[Any]]
    ) -> Iterator[Any]:
        return run_all(servers, items, partial(_skipping_faults, work), self.recipe.server.concurrency)

    def _complete(self, server: Server, job: Job, held: ExitStack, **options: Any) -> Completion:
        if size := (len(job.prompt) + job.max_tokens) * self.fleet[server].bytes_per_token:
            held.enter_context(self._budget.hold(size))
        return complete(server, job, **options)

    def _raw(self, server: Server, sample: Sample, completion: Completion) -> Raw:
        file, probed = (
            completion.states and take(completion.states, sample.tokens[:-1]),
            self.fleet[server].states,
        )
        if not file or not probed:
            raise Fault(NO_FILE)
        if file.states.shape[1:] != probed.states.shape[1:] or file.layers != probed.layers:
            raise Fault("the server's states have other layers than at the start")
        return sample, file.states, self._columns[server]

    def _answer(self, server: Server, request: Request, held: ExitStack) -> Iterator[Sample | Skip | Raw]:
        job = self.plan(server, request)
        if not isinstance(job, Job):
            yield job
            return
        inline = self.method == "inline" and server in self._columns
        # One log-probability a token gives its normaliser, and spares us a pass over the whole vocabulary.
        top = TOP_LOGPROBS if self.top_only else int(self.method != "transformers")
        completion = self._complete(server, job, held, top=top, with_states=inline)
        if max(completion.sample.reply) >= self.tensors.spec.vocab_size:
            completion.discard_states()
            raise Fault("the server's reply has ids outside the target's vocabulary")
        yield completion.sample
        if not inline:
            completion.discard_states()
            return
        # The reply is safe. States that fail here are asked for again, by prefill.
        with suppress(Fault):
            yield self._raw(server, completion.sample, completion)

    def _prefill(self, server: Server, sample: Sample, held: ExitStack) -> Iterator[Skip | Raw]:
        if len(sample.tokens) > self.fleet[server].context:
            yield Skip(sample.key, TOO_LONG)
            return
        job = Job(sample.key, sample.tokens[:-1], Sampling(temperature=0.0), 1, 0)
        yield self._raw(server, sample, self._complete(server, job, held))

    def _features(self, raw: Raw) -> Features | Skip:
        sample, states, columns = raw
        final = None
        if columns.final is not None and not self.top_only:
            final = self.tensors.normed(states[len(sample.prompt) - 1 :, columns.final])
        features = features_of(sample, states[:, columns.aux].flatten(1), final, self.tensors)
        return features if finite(features) else Skip(sample.key, NOT_FINITE, permanent=False)


def _skipping_faults(
    work: Callable[..., Iterator[Any]], server: Server, item: Request | Sample, held: ExitStack
) -> Iterator[Any]:
    try:
        yield from work(server, item, held)
    except Unreachable:
        raise
    except Fault as fault:
        yield Skip(item.key, str(fault), permanent=False)
