"""A run's states for training and scoring: from the store, or under a disk cap by a new prefill."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property

import torch

from eagle_train.errors import EagleTrainError
from eagle_train.progress import log
from eagle_train.records import Features, Sample, Skip, common_prefix
from eagle_train.run.folder import StoredRun
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.faults import MOST_FAULTS
from eagle_train.teacher.interface import Teacher
from eagle_train.teacher.served.roll_call import Absence

BATCHES_AHEAD = 3
READ_AT_ONCE = 16
MOST_LEFT_OUT = 0.01


class RunStates(ExitStack):
    """Streamed states are rounded as the store would round them, used, and dropped."""

    def __init__(self, run: StoredRun, ranks: int = 1) -> None:
        super().__init__()
        self.run, self.ranks = run, ranks
        self.ahead = BATCHES_AHEAD if run.streams else 1
        self._alone = threading.Lock()
        self._asked, self._left_out = 0, set[str]()

    @cached_property
    def _teacher(self) -> Teacher:
        """Each rank has its own, with its share of the limits."""
        run, recipe = self.run, self.run.recipe
        server = {
            "concurrency": max(1, recipe.server.concurrency // (self.ranks * self.ahead)),
            "in_flight_gb": recipe.server.in_flight_gb / self.ranks,
        }
        store = {"max_gb": recipe.store.max_gb and recipe.store.max_gb / self.ranks}
        recipe = recipe.changed(server=server, store=store)
        layers = run.store.layers
        absence: Absence = "tolerated" if "transformers" in (run.state.capture or "") else "awaited"
        teacher = self.enter_context(open_teacher(recipe, run.tensors, layers, run.folder, "states", absence))
        held = run.holdings
        teacher.check_room(int((held.prompt_tokens + held.reply_tokens)[~held.captured].max()))
        return teacher

    def start(self, keys: Sequence[str]) -> Callable[[], list[Features]]:
        """The function that is returned reads what is stored and captures the rest, in any thread."""
        store, journal = self.run.store, self.run.journal
        streamed = {key for key in keys if key not in store}
        teacher = self._teacher if streamed else None

        def finish() -> list[Features]:
            stored = [store.open(key) for key in keys if key not in streamed]
            if teacher is None:
                return stored
            samples = {key: journal.read(key) for key in keys if key in streamed}
            with nullcontext() if teacher.thread_safe else self._alone:
                made = self._capture(teacher, samples)
            return stored + [made[key] for key in keys if key in made]

        return finish

    def read(self, keys: Sequence[str]) -> Iterator[Features]:
        for first in range(0, len(keys), READ_AT_ONCE):
            yield from self.start(keys[first : first + READ_AT_ONCE])()

    def _capture(self, teacher: Teacher, samples: dict[str, Sample]) -> dict[str, Features]:
        made: dict[str, Features] = {}
        failed: dict[str, str] = {}
        for _ in range(2):
            missing = sorted((s for key, s in samples.items() if key not in made), key=lambda s: s.tokens)
            for result in teacher.capture(missing) if missing else ():
                if isinstance(result, Skip):
                    failed[result.key] = result.reason
                else:
                    made[result.key] = self._as_stored(result, list(made.values()))
        self._asked += len(samples)
        for key in failed.keys() - made.keys():
            self._leave_out(key, failed[key])
        return made

    def _as_stored(self, features: Features, others: list[Features]) -> Features:
        """A prefix that another sample of the batch has is held once."""
        fed = features.tokens[:-1]
        lengths = [common_prefix(fed, other.tokens[:-1]) for other in others]
        shared = min(max(lengths, default=0), len(fed) - 1)
        prefix = others[lengths.index(max(lengths))].aux_rows(0, shared) if shared else []
        own = self.run.store.rounded(torch.cat(features.aux_rows(shared, len(fed))))
        final = None if features.final is None else features.final.bfloat16()
        return replace(features, aux=(*prefix, own[:]), final=final)

    def _leave_out(self, key: str, reason: str) -> None:
        self._left_out.add(key)
        if len(self._left_out) > max(MOST_FAULTS, MOST_LEFT_OUT * self._asked):
            raise EagleTrainError(
                f"{len(self._left_out)} samples could not be captured again, the last because {reason}",
                "The checkpoints are intact. Check the server's log, then run the same command.",
            )
        # As an error, which ranks above 0 show too.
        log.error("A sample is left out of its batch (%d so far): %s.", len(self._left_out), reason)
