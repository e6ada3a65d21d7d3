"""The replies and states on which a head is scored: a run's where it has them, and else the teacher's."""

import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eagle_train.assess.figures import figures
from eagle_train.assess.scorer import Scorer
from eagle_train.errors import EagleTrainError, InputError, first_line
from eagle_train.progress import log, track
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.run.folder import StoredRun
from eagle_train.store.damage import Damaged
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.interface import NoStates, Teacher
from eagle_train.traffic.spool import Shelf
from eagle_train.training.scoring import Scored


class Replies(ExitStack):
    """States from the teacher are passed on as they come, unrounded, and are not stored."""

    def __init__(self, recipe: Recipe, scorer: Scorer, source: StoredRun | None = None) -> None:
        super().__init__()
        self.recipe, self.scorer, self.source = recipe, scorer, source
        self.layers = scorer.head.spec.aux_layers
        """Those to capture."""
        self.keys: list[str] = []
        """Of the replies that have had their states."""
        self._uncaptured = self.enter_context(closing(Shelf()))
        """On disk, as all the replies may wait here."""
        self.skipped: Counter[str] = Counter()
        self.cut = self.unconstrained = 0
        self.no_states: NoStates | None = None

    @cached_property
    def teacher(self) -> Teacher:
        self.scorer.leave_the_gpu()  # A launched vLLM wants its GPUs empty.
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        opened = partial(
            open_teacher, self.recipe, self.scorer.tensors, self.layers, scratch, absence="refused"
        )
        try:
            return self.enter_context(opened("both"))
        except NoStates as error:
            # A server's own counters and its speed can be had without states.
            teacher, self.no_states = self.enter_context(opened("replies")), error
            if teacher.speculation:
                return teacher
            raise

    def read(self, keys: Sequence[str], requests: Iterable[Request]) -> Iterator[Features]:
        return self.with_states(self._answers(keys, requests), len(keys))

    def _answers(
        self, keys: Sequence[str], requests: Iterable[Request]
    ) -> Iterator[Sample | Features | Skip]:
        source, unanswered = self.source, set()
        for key in keys:
            if source and key in source.skipped:
                yield Skip(key, source.skipped[key]["reason"])
            elif source and key in source.journal:
                yield source.journal.read(key)
                if key in source.store and source.has_layers(self.layers):
                    try:
                        yield source.store.read(key)
                    except Damaged as error:
                        log.warning("%s, so the target gives a sample's states again.", error.cause)
            else:
                unanswered.add(key)
        if unanswered:
            yield from self.teacher.generate(request for request in requests if request.key in unanswered)

    def take(self, result: Sample | Skip) -> None:
        """A sample waits for `with_states`."""
        if isinstance(result, Skip):
            self.skipped[result.reason] += 1
            return
        self.cut += result.cut
        self.unconstrained += result.unconstrained
        try:
            self._uncaptured.put(result.key, result)
        except sqlite3.OperationalError as error:
            raise EagleTrainError(
                f"Cannot keep the replies in {tempfile.gettempdir()}: {first_line(error)}",
                "Point TMPDIR at a disk with more room, or lower --limit.",
            ) from None

    def with_states(self, made: Iterable[Sample | Features | Skip], count: int) -> Iterator[Features]:
        """The features among `made`, then those of the samples that came without."""

        def results() -> Iterator[Sample | Features | Skip]:
            for result in watch_faults(iter(made), Sample):
                if not isinstance(result, Sample):
                    self._uncaptured.pop(result.key)
                yield result
            if self._uncaptured:
                samples = (each[-1] for _, each in self._uncaptured.groups(take=True))
                yield from watch_faults(self.teacher.capture(samples), Features)

        with track("Evaluating", count, "requests") as advance:
            for result in results():
                if not isinstance(result, Sample):
                    advance(1)
                if isinstance(result, Features):
                    self.keys.append(result.key)
                    yield result
                else:
                    self.take(result)

    def require(self, scored: Sized) -> None:
        if not len(scored):
            reason = next(iter(self.skipped), "no reply has two tokens or more")
            raise InputError(f"There is nothing to score: {reason}", "Check the traffic, and --max-tokens.")

    def figures(self, scores: Sequence[Scored], k: int) -> dict[str, Any]:
        self.require(scores)
        counts = {"replies_cut": self.cut, "unconstrained": self.unconstrained, "skipped": dict(self.skipped)}
        return figures(scores, k) | counts
