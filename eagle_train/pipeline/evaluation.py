"""A head, a teacher and some requests: what `eval`, `verify` and `diagnose` all need."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from eagle_train.assess import serving
from eagle_train.assess.figures import acceptance_findings, figures
from eagle_train.assess.scorer import Scorer
from eagle_train.errors import InputError
from eagle_train.formats.folder import StoredHead
from eagle_train.pipeline.options import Location, Locations, Options, target_of
from eagle_train.pipeline.run import Run
from eagle_train.pipeline.session import fingerprints, sampled_target, settings_of
from eagle_train.processes import release_memory
from eagle_train.progress import track
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Finding, Request, Sample, Skip
from eagle_train.target.tensors import TargetTensors, read_tensors
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.interface import Teacher
from eagle_train.teacher.served.teacher import NoStates, ServedTeacher
from eagle_train.training.scoring import Scored, total


class Evaluation(ExitStack):
    """States from the teacher are scored as they come, unrounded, and are not stored."""

    def __init__(
        self,
        recipe: Recipe,
        tensors: TargetTensors,
        stored: StoredHead,
        layers: tuple[int, ...] = (),
        depth: int = 0,
    ) -> None:
        """`layers` are those to capture, if not the head's own. `depth` scores more than k drafts."""
        super().__init__()
        self.layers, self.depth = layers or stored.config.spec.aux_layers, depth
        self.scores: list[Scored] = []
        self.tokens: dict[str, Tensor] = {}
        self.recipe, self.tensors, self.stored = recipe, tensors, stored
        self.scorer = Scorer(stored.build(tensors), recipe.compute)
        self.skipped: Counter[str] = Counter()
        self.cut = 0
        self.no_states: NoStates | None = None

    @cached_property
    def teacher(self) -> Teacher:
        # A launched vLLM wants its GPUs empty.
        self.scorer.leave_the_gpu()
        release_memory()
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        opened = partial(open_teacher, self.recipe, self.tensors, self.layers, scratch)
        try:
            return self.enter_context(opened("both"))
        except NoStates as error:
            # A server's own counters and its speed can be had without states.
            teacher, self.no_states = self.enter_context(opened("replies")), error
            if isinstance(teacher, ServedTeacher) and serving.serving(teacher):
                return teacher
            raise

    def features(self, made: Iterable[Sample | Features | Skip], count: int) -> Iterator[Features]:
        """The features among `made`, then those of its samples that came without."""
        uncaptured: dict[str, Sample] = {}

        def results() -> Iterator[Sample | Features | Skip]:
            yield from watch_faults(iter(made), Sample)
            if uncaptured:
                yield from watch_faults(self.teacher.capture(list(uncaptured.values())), Features)

        with track("Evaluating", count, "requests") as advance:
            for result in results():
                if isinstance(result, Sample):
                    uncaptured[result.key] = result
                    self.cut += result.cut
                    continue
                uncaptured.pop(result.key, None)
                advance(1)
                if isinstance(result, Skip):
                    self.skipped[result.reason] += 1
                else:
                    self.tokens[result.key] = result.tokens
                    yield result

    def material(
        self, keys: Sequence[str], requests: Iterable[Request], source: Run | None
    ) -> Iterator[Sample | Features | Skip]:
        """From the run where it has them, and else from the teacher."""
        unanswered = set()
        for key in keys:
            if source and key in source.skipped:
                yield Skip(key, source.skipped[key]["reason"])
            elif source and key in source.journal:
                yield source.journal.read(key)
                if key in source.store and source.has_layers(self.layers):
                    yield source.store.read(key)
            else:
                unanswered.add(key)
        if unanswered:
            yield from self.teacher.generate(request for request in requests if request.key in unanswered)

    def nothing_to_score(self) -> InputError:
        reason = next(iter(self.skipped), "no reply has two tokens or more")
        return InputError(f"There is nothing to score: {reason}", "Check the traffic, and --max-tokens.")

    def measure(self, features: Iterable[Features], k: int) -> dict[str, Any]:
        self.scores = scores = self.scorer.score(features, max(k, self.depth))
        if not scores:
            raise self.nothing_to_score()
        found = acceptance_findings(scores, k, self.stored.config.trained_context)
        return figures(scores, k) | {
            "replies_cut": self.cut,
            "skipped": dict(self.skipped),
            "findings": [asdict(f) for f in found],
        }

    def serving_teacher(self) -> ServedTeacher | None:
        """The teacher, if one of its servers serves a head."""
        teacher = self.teacher if self.recipe.server.urls else None
        return teacher if isinstance(teacher, ServedTeacher) and serving.serving(teacher) else None

    def against_server(
        self,
        teacher: ServedTeacher,
        requests: Sequence[Request],
        watch: Callable[[Iterator[Features]], Iterator[Features]] = iter,
    ) -> dict[str, Any]:
        """The prediction for the very tokens that the server returned, at the server's own k."""
        served = serving.send_traffic(teacher, requests)
        speed, findings = serving.measure_speed(teacher, requests, self.recipe.eval.concurrency)
        measured, k = (
            {"server": served.counted.figures() | {"version": served.version}, "speed": speed},
            len(served.counted.accepted),
        )
        if self.no_states:
            message = f"These are the server's counts, and nothing was predicted. {self.no_states.cause}."
            findings.append(Finding("not_run", "info", message, self.no_states.fix))
            return served.counted.figures() | measured | {"findings": [asdict(f) for f in findings]}
        result = self.measure(watch(self.features(served.results, len(requests))), k)
        result["findings"] += map(asdict, serving.compare(served, total(self.scores, k)) + findings)
        return result | measured


def open_source(
    recipe: Location | None, options: Options, from_run: Location | None, traffic: Locations
) -> tuple[Run | None, Recipe, TargetTensors]:
    """The run in `--from`, the settings, and the target's tensors, which that run may supply."""
    source = None if from_run is None else Run.existing(from_run)
    settings = settings_of(recipe, options, source, traffic)
    if source:
        wanted = fingerprints(settings, ())["replies"]
        source.check(source.state["stages"]["replies"], wanted, "Use that value, or leave out --from.")
    target = sampled_target(settings, (source and source.target(settings)) or target_of(settings), source)
    return source, settings, source.tensors(target) if source else read_tensors(target)
