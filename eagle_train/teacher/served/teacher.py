"""Replies from vLLM servers, and states in whichever way they allow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Sampling, Skip
from eagle_train.target.model import TargetUnavailable
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.teacher.interface import NOT_FINITE, Needs, NoStates, Teacher
from eagle_train.teacher.jobs import TOO_LONG, Job, JobMaker
from eagle_train.teacher.served import preflight
from eagle_train.teacher.served.completions import Completion, complete
from eagle_train.teacher.served.extraction import Arrival, Extraction, Orphan
from eagle_train.teacher.served.http import Fault, Server, Unreachable
from eagle_train.teacher.served.pool import ByteBudget, run_all
from eagle_train.teacher.served.prefixes import RECENT, Prefixes
from eagle_train.teacher.served.probe import Probed
from eagle_train.teacher.served.speculation import Speculation

TOP_LOGPROBS = 20
MODES = {
    "inline": "vLLM, with generation",
    "prefill": "vLLM, by prefill",
    "transformers": "transformers, by prefill",
}


class ServedTeacher(Teacher):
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
        self._budget = ByteBudget(recipe.server.in_flight_gb * 1e9, recipe.store.half_cap)
        self._dead: set[Server] = set()
        for probed in fleet:
            probed.renderer.room = partial(self._room, probed)
        self.checks = checks = preflight.Checks()
        preflight.check_tokenizers(fleet, recipe, tensors, checks)
        self._columns = {
            p.server: preflight.check_states(p, recipe, tensors, layers, checks) for p in fleet if p.states
        }
        preflight.compare_contexts(fleet, recipe, tensors.spec)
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
        elif plain:
            checks.not_run(preflight.LOGITS, "no states are taken")
        no_final = (
            any(c.final is None for c in self._columns.values())
            if self._columns
            else not tensors.spec.emits_final_state(recipe.server.env)
        )
        self.top_only = bool(recipe.server.top_logprobs) or (no_final and not self._embedded)
        if self.top_only:
            log.warning(
                "The teacher is each reply's top %d log-probabilities, not the final state; logged replies are "
                "hard labels.",
                TOP_LOGPROBS,
            )
        self.mode = MODES[self.method] + f", with top-{TOP_LOGPROBS} log-probabilities" * self.top_only
        self.unchecked, self.thread_safe = checks.missed, self.method != "transformers"
        self.renderer = fleet[0].renderer
        if speculating := [probed for probed in fleet if probed.serves_a_head]:
            without = next((p.server for p in fleet if not p.serves_a_head and not p.states), None)
            server, context = speculating[0].server, min(probed.context for probed in speculating)
            generate, plan = partial(self.generate, servers=[server]), partial(self._plan, server)
            self.speculation = Speculation(server, without, context, generate, plan)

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
            (features,) = self.capture([sample])
            if isinstance(features, Features) and features.final is not None:
                preflight.check_top_tokens(server.url, sample, features.final, self.tensors)
                self.checks.ran(preflight.LOGITS)
            else:
                self.checks.not_run(
                    preflight.LOGITS, f"there is no final state for the reply of {server.url}"
                )

    def _plan(self, server: Server, request: Request) -> Job | Sample | Skip:
        return JobMaker(
            self.fleet[server].renderer, self.recipe.generate, self.tensors.spec, self._context
        ).plan(request)

    def check_context(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        results = self._run(
            self._generators, requests, lambda server, request, held: iter([self._plan(server, request)])
        )
        too_long = sum(isinstance(result, Skip) and result.reason == TOO_LONG for result in results)
        preflight.check_context(too_long, len(requests), self._context, self.recipe)

    def check_room(self, tokens: int) -> None:
        self._budget.check(max(probed.file_bytes(tokens) for probed in self.fleet.values()))

    def generate(
        self, requests: Iterable[Request], servers: list[Server] | None = None
    ) -> Iterator[Sample | Features | Skip]:
        extraction = self._extraction()
        results = self._run(servers or self._generators, requests, partial(self._answer, extraction))
        for result in extraction.joined(results):
            # The reply is safe. States that fail here are asked for again, by prefill.
            if not isinstance(result, Orphan) and not (
                isinstance(result, Skip) and result.reason == NOT_FINITE
            ):
                yield result

    def capture(self, samples: Iterable[Sample]) -> Iterator[Features | Skip]:
        if self._embedded:
            yield from self._embedded.capture(samples, top_only=self.top_only)
            return
        for extraction in self._extraction(), self._extraction(recent=0):
            orphans = []
            results = self._run(list(self._columns), samples, partial(self._prefill, extraction))
            for result in extraction.joined(results):
                if isinstance(result, Orphan):
                    orphans.append(result.sample)
                elif not isinstance(result, Sample):
                    yield result
            if not (samples := orphans):
                return

    def _extraction(self, recent: int = RECENT) -> Extraction:
        return Extraction(self.tensors, self._columns, self._budget, self.top_only, Prefixes(recent))

    def _run(
        self, servers: list[Server], items: Iterable[Any], work: Callable[..., Iterator[Any]]
    ) -> Iterator[Any]:
        guarded = partial(_skipping_faults, work)
        return run_all(servers, items, guarded, self.recipe.server.concurrency, self._dead)

    def _room(self, probed: Probed, tokens: int, skipped: int = 0) -> AbstractContextManager[None]:
        size = probed.file_bytes(tokens, skipped)
        return self._budget.hold(size) if size else nullcontext()

    def _checked(self, completion: Completion) -> Sample:
        if max(completion.sample.reply) >= self.tensors.spec.vocab_size:
            completion.discard_states()
            raise Fault("the server's reply has ids outside the target's vocabulary")
        return completion.sample

    def _answer(
        self, extraction: Extraction, server: Server, request: Request, held: ExitStack
    ) -> Iterator[Sample | Skip | Arrival]:
        job, probed = self._plan(server, request), self.fleet[server]
        # One log-probability a token gives its normaliser, and spares us a pass over the whole vocabulary.
        top = TOP_LOGPROBS if self.top_only else int(self.method != "transformers")
        if not isinstance(job, Job):
            yield job
        elif self.method == "inline" and server in self._columns:
            with closing(extraction.ask(probed, job, held, top=top)) as steps:
                completion = next(steps)
                assert isinstance(completion, Completion)
                yield self._checked(completion)
                with suppress(Fault):
                    yield from (step for step in steps if isinstance(step, Arrival))
        else:
            skip = len(job.prompt) * probed.can_skip
            held.enter_context(self._room(probed, len(job.prompt), skip))
            completion = complete(server, job, top=top, skip=skip)
            yield self._checked(completion)
            completion.discard_states()

    def _prefill(
        self, extraction: Extraction, server: Server, sample: Sample, held: ExitStack
    ) -> Iterator[Skip | Arrival]:
        if len(sample.tokens) > self.fleet[server].context:
            yield Skip(sample.key, TOO_LONG)
            return
        job = Job(sample.key, sample.tokens[:-1], Sampling(temperature=0.0), 1, 0)
        steps = extraction.ask(self.fleet[server], job, held, sample)
        yield from (step for step in steps if isinstance(step, Arrival))


def _skipping_faults(
    work: Callable[..., Iterator[Any]], server: Server, item: Request | Sample, held: ExitStack
) -> Iterator[Any]:
    try:
        yield from work(server, item, held)
    except Unreachable:
        raise
    except Fault as fault:
        yield Skip(item.key, str(fault), permanent=False)
