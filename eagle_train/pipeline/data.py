"""The regenerate and capture stages: ask the teacher for whatever the run still lacks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, takewhile
from typing import Any

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.pipeline.options import target_of
from eagle_train.pipeline.run import Run, held_out_first
from eagle_train.pipeline.session import Session
from eagle_train.processes import release_memory
from eagle_train.progress import log, track
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import watch_faults
from eagle_train.teacher.interface import Needs, Teacher
from eagle_train.teacher.served.teacher import ServedTeacher

PREFLIGHT_REQUESTS = 32


class DataStages:
    def __init__(
        self, session: Session, requests: Callable[[], Iterable[Request]] | None, states: bool
    ) -> None:
        """`requests` is None when the run has only another run's rows. `states` asks for capture too."""
        self.session, self.run = session, session.run
        self.requests, self.states = requests, states
        self._skips: list[Skip] = []

    def _open_keys(self) -> list[str]:
        run, server = self.run, self.session.recipe.server
        if run.training_began:
            # What failed before training began stays out, or the steps would change.
            return [row.key for row in run.rows if row.key not in run.skipped]
        retry = bool(server.urls or server.launch)
        return [
            row.key
            for row in run.rows
            if row.key not in run.skipped or (retry and not run.skipped[row.key]["permanent"])
        ]

    def _unanswered(self) -> set[str]:
        run = self.run
        keys = {key for key in self._open_keys() if key not in run.journal and key not in run.store}
        if self.requests is None and (unasked := keys - set(run.skipped)):
            raise InputError(
                f"The run in --from has no reply yet to {len(unasked):,} requests",
                "Finish it, or give its --traffic too.",
            )
        return keys if self.requests else set()

    def _uncaptured(self) -> list[str]:
        run, failed = self.run, {skip.key for skip in self._skips}
        if not self.states or run.store.full or (run.streams and run.training_began):
            return []
        keys = {key for key in self._open_keys() if key in run.journal and key not in run.store} - failed
        return [row.key for row in held_out_first(run.rows) if row.key in keys]

    def _answers(self, teacher: Teacher, keys: set[str]) -> Iterator[Sample | Features | Skip]:
        """Under a cap the held-out requests go first, so that their states are the ones kept."""
        assert self.requests
        held_out = {row.key for row in self.run.rows if row.split != "train" and self.run.streams}
        for part in filter(None, (keys & held_out, keys - held_out)):
            yield from teacher.generate(request for request in self.requests() if request.key in part)

    def complete(self) -> None:
        if (unanswered := self._unanswered()) or self._uncaptured():
            self._ask(unanswered)
            release_memory()
        self.run.store.merge()
        self._settle()

    def _ask(self, unanswered: set[str]) -> None:
        session, run = self.session, self.run
        if target_of(session.recipe) != session.target:
            cause = f"The config of {session.target.repository} has changed since this run began"
            raise InputError(cause, "Use a new --out.")
        layers = session.head.aux_layers
        needs: Needs = "replies" if not self.states else "both" if unanswered else "states"
        with open_teacher(session.recipe, session.tensors, layers, run.folder, needs) as teacher:
            if isinstance(teacher, ServedTeacher) and unanswered and self.requests:
                stride = -(-len(run.rows) // PREFLIGHT_REQUESTS)
                teacher.check_context(list(islice(self.requests(), 0, None, stride)))
            run.state["capture"] = teacher.mode
            run.state["unchecked"] = teacher.checks.missed if isinstance(teacher, ServedTeacher) else ""
            run.save()
            if unanswered and self.requests:
                results = self._answers(teacher, unanswered)
                self._keep(results, "Regenerating", len(unanswered), Sample)
            if keys := self._uncaptured():
                samples = takewhile(lambda _: not run.store.full, map(run.journal.read, keys))
                self._keep(teacher.capture(samples), "Capturing", len(keys), Features)

    def _keep(
        self, results: Iterator[Sample | Features | Skip], label: str, count: int, awaited: type
    ) -> None:
        total = len(self.run.rows)
        # One odd conversation is one fault, and a request that was skipped before is no news.
        blame = {row.key: row.conversation for row in self.run.rows if row.key not in self.run.skipped}
        with ExitStack() as stack:
            advance = stack.enter_context(track(label, total, "requests", total - count))
            for result in stack.enter_context(closing(watch_faults(results, awaited, blame.get))):
                if isinstance(result, Sample):
                    self.run.journal.add(result)
                elif isinstance(result, Features):
                    self.run.store.add(result)
                else:
                    self._skips.append(result)
                if isinstance(result, (awaited, Skip)):
                    advance(1)

    def _settle(self) -> None:
        """Skips are recorded only now: a stage that stopped on a fault leaves them all to be asked again."""
        run = self.run
        if self._skips and not len(run.journal):
            reason, _ = Counter(skip.reason for skip in self._skips).most_common(1)[0]
            raise InputError(
                f"No request gave a reply: {reason}", "Check that the traffic is for this target."
            )
        if self._skips and run.training_began:
            raise EagleTrainError(
                f"States that training needs are lost, and {self._skips[0].reason}",
                "Run the same command again.",
            )
        done = run.store if self.states else run.journal
        streamed = run.journal if run.streams and not run.training_began else ()
        run.skipped = {
            key: why
            for key, why in run.skipped.items()
            if key not in done and (why["permanent"] or key not in streamed)
        }
        run.skipped |= {
            skip.key: {"reason": skip.reason, "permanent": skip.permanent} for skip in self._skips
        }
        run.save()
        for reason, count in Counter(skip.reason for skip in self._skips).items():
            log.warning("Skipped %d requests: %s.", count, reason)


def data_summary(run: Run) -> dict[str, Any]:
    entries = [run.journal.entries[row.key] for row in run.rows if row.key in run.journal]
    return {
        "requests": dict(Counter(row.split for row in run.rows)),
        "replies": len(entries),
        "prompt_tokens": sum(entry.prompt_tokens for entry in entries),
        "reply_tokens": sum(entry.reply_tokens for entry in entries),
        "replies_cut": sum(entry.cut for entry in entries),
        "skipped": dict(
            Counter(run.skipped[row.key]["reason"] for row in run.rows if row.key in run.skipped)
        ),
        "capture": run.state.get("capture"),
        "unchecked": run.state.get("unchecked") or None,
        "captured": sum(row.key in run.store for row in run.rows),
        "streamed": sum(row.key not in run.store and bool(run.sizes(row.key)) for row in run.rows),
        "stored_bytes": run.store.size(),
    }
