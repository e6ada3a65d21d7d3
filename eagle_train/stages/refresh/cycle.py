"""One refresh, from the logs to the gate."""

from pathlib import Path
from typing import Any

from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Locations
from eagle_train.run import status
from eagle_train.run.attempt import Run
from eagle_train.run.folder import StoredRun
from eagle_train.run.ledger import Ledger
from eagle_train.run.seen import Seen
from eagle_train.run.settings import continuing
from eagle_train.sizing.capacity import check_compute
from eagle_train.stages.launch import Rendezvous
from eagle_train.stages.refresh import lineage, retention
from eagle_train.stages.refresh.generation import next_generation
from eagle_train.stages.refresh.intake import NOTHING_NEW, Arrivals, Intake, Stop, shortage
from eagle_train.stages.refresh.retarget import STAGING, check_move, retarget
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors


class Cycle:
    """Opening one changes nothing. The caller holds the run's lock."""

    def __init__(self, folder: Path, settings: Recipe, *, force: bool = False) -> None:
        self.settings, self.force, self.ledger = settings, force, Ledger.of(folder)
        self.pool = Run(folder, continuing(settings, self.ledger), None)
        status.check_stored(self.pool)
        self.seen = Seen(self.pool, with_passed=not force)
        self._conversations = 0
        self._summary: dict[str, Any] | None = None

    def make_writable(self) -> None:
        """From here on the run is a refreshed one."""
        pool = self.pool
        lineage.adopt(pool, self.ledger)
        pool.recipe = continuing(self.settings, self.ledger).changed(head={"kind": pool.spec.kind})
        pool.store.begin(status.fingerprints(pool)["features"], self.settings.store.half_cap)
        pool.mend_tokens()
        # What a stopped refresh had not yet asked is unseen again.
        retention.retire(pool, ~pool.holdings.answered & ~pool.holdings.captured & ~pool.skipping())

    def trim(self) -> None:
        retention.trim(self.pool, self.settings.refresh, self.seen)

    def _give_up(self, stop: Stop) -> Stop:
        """Without a head, a generation stays due."""
        if self.ledger.generations:
            self.ledger.due = self.ledger.current is None
            self.ledger.save()
        return stop

    def _take_in(self, arrivals: Arrivals) -> Stop | None:
        ledger = self.ledger
        stopped = self.pool.index.column(lambda kind: kind.intake > ledger.intakes).any()
        if not (self.force or ledger.due or stopped) and ledger.stamp and ledger.stamp == arrivals.mark:
            return NOTHING_NEW
        intake = Intake(self.pool, ledger, arrivals, self.force)
        self._conversations, self._summary = intake.conversations, arrivals.summary
        if stop := intake.too_little():
            ledger.stamp = arrivals.mark
            return self._give_up(stop)
        check_compute(self.settings)
        intake.check_room()
        if not ledger.generations:
            self.make_writable()
        return intake.take()

    def _unusable(self) -> Stop | None:
        """The target may have skipped requests, or answered with a single token."""
        pool, learned = self.pool, self.ledger.learned
        pending = pool.index.column(lambda kind: kind.intake > learned and not kind.replay)
        stop = shortage(pool.index, pending & pool.usable() & (pool.holdings.reply_tokens > 1), 1)
        return stop and self._give_up(stop)

    def run(self, traffic: Locations, rendezvous: Rendezvous | None) -> dict[str, Any]:
        pool, ledger, limits, stop = self.pool, self.ledger, self.settings.refresh, None
        if ledger.generations or retention.too_old(pool, limits).any() or retention.excess(pool, limits):
            self.make_writable()
        if ledger.due and ledger.next_folder.exists():
            log.info(
                "Generation %s was stopped, and goes on. Later traffic waits for the next refresh.",
                ledger.next_folder.name,
            )
        else:
            if not ledger.due:
                self.trim()
            with Arrivals(pool, traffic, self.seen) as arrivals:
                stop = self._take_in(arrivals)
        result: dict[str, Any] = {"conversations": self._conversations}
        if stop := stop or self._unusable():
            return result | {"outcome": stop.outcome, "reason": stop.reason, "before": stop.before}
        result["findings"] = next_generation(pool, ledger, self._summary, rendezvous)["findings"]
        self.trim()
        made = ledger.generations[-1]
        result |= {
            name: getattr(made, name) for name in ("before", "after", "old_before", "old_after", "reason")
        }
        return result | {"outcome": made.status, "promoted": made.status == "promoted"}


def follow_the_target(run: StoredRun, settings: Recipe, *, named: bool) -> None:
    """A target that is `named` may have new weights under its old name."""
    same_name = settings.target.model == run.recipe.target.model
    if not same_name or (named and read_tensors(target_of(settings)).digest != run.tensors.digest):
        check_move(run, target_of(settings))
        as_it_was = Cycle(run.folder, settings.changed(target={"model": run.recipe.target.model}))
        as_it_was.make_writable()
        as_it_was.trim()
        retarget(as_it_was.pool, continuing(settings, as_it_was.ledger))
    elif (run.folder / STAGING).exists():
        log.warning(
            "%s has replies of another target. Give that --target to go on, or delete it.",
            run.folder / STAGING,
        )
