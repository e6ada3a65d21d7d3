"""The replies and states on which a head is scored: a run's where it has them, and else the teacher's."""

import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle_train.assess.figures import figures
from eagle_train.assess.scorer import Scorer
from eagle_train.errors import EagleTrainError, InputError, LacksLayers, first_line
from eagle_train.progress import log, track
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.run.folder import StoredRun
from eagle_train.store.damage import Damaged
from eagle_train.store.layers import with_layers
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import Result, watch_faults
from eagle_train.teacher.interface import Needs, NoStates, Teacher
from eagle_train.traffic.spool import Shelf
from eagle_train.training.scoring import Scored


class Replies(ExitStack):
    """States from the teacher are passed on as they come, unrounded, and are not stored."""

    def __init__(
        self,
        recipe: Recipe,
        tensors: TargetTensors,
        scorers: Sequence[Scorer],
        source: StoredRun | None = None,
    ) -> None:
        super().__init__()
        self.recipe, self.tensors, self.scorers, self.source = recipe, tensors, list(scorers), source
        self.layers = tuple(sorted({layer for scorer in scorers for layer in scorer.head.spec.aux_layers}))
        """Those that every sample must have."""
        self._further: tuple[int, ...] = ()
        self._insist = False
        self.lacks_layers: LacksLayers | None = None
        """Why the teacher does not give the further layers."""
        self.keys: list[str] = []
        """Of the replies that have had their states."""
        self._uncaptured = self.enter_context(closing(Shelf()))
        """On disk, as all the replies may wait here."""
        self.skipped: Counter[str] = Counter()
        self.cut = self.unconstrained = 0
        self.no_states: NoStates | None = None

    def add_layers(self, layers: tuple[int, ...], *, insist: bool) -> None:
        """Samples get these too, where they can be had. Without `insist`, the target is not asked for them alone."""
        self._further, self._insist = layers, insist

    @property
    def _all_layers(self) -> tuple[int, ...]:
        return tuple(sorted({*self.layers, *self._further}))

    def _open(self, needs: Needs) -> Teacher:
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        layers = self._all_layers or self.tensors.spec.engine_aux_layers
        return self.enter_context(open_teacher(self.recipe, self.tensors, layers, scratch, needs, "refused"))

    def _open_for_states(self) -> Teacher:
        try:
            return self._open("both")
        except LacksLayers as error:
            if self._all_layers == self.layers:
                raise
            self.lacks_layers, self._further = error, ()
            return self._open("both")

    @cached_property
    def teacher(self) -> Teacher:
        for scorer in self.scorers:
            scorer.leave_the_gpu()  # A launched vLLM wants its GPUs empty.
        try:
            return self._open_for_states()
        except NoStates as error:
            # A server's own counters and its speed can be had without states.
            teacher, self.no_states = self._open("replies"), error
            if any(each.speculates for each in teacher.contestants):
                return teacher
            raise

    @property
    def _capturing(self) -> Teacher:
        if self.teacher and self.no_states:
            raise self.no_states
        return self.teacher

    def _labelled(self, results: Iterable[Result]) -> Iterator[Result | Features]:
        for result in results:
            yield replace(result, layers=self._all_layers) if isinstance(result, Features) else result

    def capture(self, samples: Iterable[Sample]) -> Iterator[Features]:
        """Of samples that are counted nowhere."""
        return (
            each for each in self._labelled(self._capturing.capture(samples)) if isinstance(each, Features)
        )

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
                yield from self._stored(source, key)
            else:
                unanswered.add(key)
        if unanswered:
            yield from self._labelled(
                self._capturing.generate(each for each in requests if each.key in unanswered)
            )

    def _stored(self, source: StoredRun, key: str) -> Iterator[Features]:
        for layers in dict.fromkeys([self._all_layers, self._all_layers if self._insist else self.layers]):
            if stores := source.stores_for(key, layers):
                try:
                    yield with_layers(
                        layers, *(replace(each.read(key), layers=each.layers) for each in stores)
                    )
                except Damaged as error:
                    log.warning("%s, so the target gives a sample's states again.", error.cause)
                return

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
                yield from watch_faults(self._labelled(self._capturing.capture(samples)), Features)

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
