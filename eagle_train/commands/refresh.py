"""`refresh`: keep a run's head good as its traffic drifts."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from eagle_train.assess.diagnosis.drift import current_report
from eagle_train.errors import InputError
from eagle_train.progress import log, waiting
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location, Locations, Options, listed
from eagle_train.rollout.parcel import packed
from eagle_train.rollout.servers import Rollout, doors_of, in_served_shape
from eagle_train.run import status
from eagle_train.run.attempt import Run
from eagle_train.run.folder import StoredRun, locked
from eagle_train.run.ledger import Ledger
from eagle_train.run.seen import Seen
from eagle_train.run.settings import continuing, refresh_settings
from eagle_train.sizing.capacity import check_compute
from eagle_train.stages.launch import Rendezvous, despite_damage, outside_launcher
from eagle_train.stages.refresh import lineage, retention
from eagle_train.stages.refresh.generation import next_generation
from eagle_train.stages.refresh.history import generations_of, write_history
from eagle_train.stages.refresh.intake import NOTHING_NEW, Arrivals, Intake, Stop, shortage
from eagle_train.stages.refresh.retarget import STAGING, check_move, move_in, retarget
from eagle_train.stages.restore import restore_head
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors


def _pool(folder: Path, ledger: Ledger, settings: Recipe) -> Run:
    """The run, under the settings of its next generation. Opening it changes nothing."""
    pool = Run(folder, continuing(settings, ledger), None)
    status.check_stored(pool)
    return pool


def _writable(pool: Run, ledger: Ledger, settings: Recipe) -> None:
    """From here on the run is a refreshed one."""
    lineage.adopt(pool, ledger)
    pool.recipe = continuing(settings, ledger).changed(head={"kind": pool.spec.kind})
    pool.store.begin(status.fingerprints(pool)["features"], settings.store.half_cap)
    pool.mend_tokens()
    # What a stopped refresh had not yet asked is unseen again.
    retention.retire(pool, ~pool.holdings.answered & ~pool.holdings.captured & ~pool.skipping())


def _follow_the_target(run: StoredRun, ledger: Ledger, settings: Recipe, *, named: bool) -> None:
    """A target that is `named` may have new weights under its old name."""
    if settings.target.model == run.recipe.target.model and (
        not named or read_tensors(target_of(settings)).digest == run.tensors.digest
    ):
        if (run.folder / STAGING).exists():
            log.warning(
                "%s has replies of another target. Give that --target to go on, or delete it.",
                run.folder / STAGING,
            )
        return
    check_move(run, target_of(settings))
    as_it_was = settings.changed(target={"model": run.recipe.target.model})
    _writable(pool := _pool(run.folder, ledger, as_it_was), ledger, as_it_was)
    retention.trim(pool, settings.refresh, Seen(pool))
    retarget(pool, continuing(settings, ledger))


def _take_in(
    pool: Run, ledger: Ledger, settings: Recipe, arrivals: Arrivals, force: bool, result: dict[str, Any]
) -> Stop | None:
    stopped = pool.index.column(lambda kind: kind.intake > ledger.intakes).any()
    if not (force or ledger.due or stopped) and ledger.stamp and ledger.stamp == arrivals.mark:
        return NOTHING_NEW
    intake = Intake(pool, ledger, arrivals, force)
    result["conversations"] = intake.conversations
    if stop := intake.too_little():
        if ledger.generations:
            ledger.stamp, ledger.due = arrivals.mark, ledger.current is None
            ledger.save()
        return stop
    check_compute(settings)
    intake.check_room()
    if not ledger.generations:
        _writable(pool, ledger, settings)
    return intake.take()


def _refresh(
    folder: Path, settings: Recipe, traffic: Locations, force: bool, rendezvous: Rendezvous | None
) -> dict[str, Any]:
    ledger = Ledger.of(folder)
    pool, result, stop, summary = _pool(folder, ledger, settings), dict[str, Any](), None, None
    seen, limits = Seen(pool, with_passed=not force), settings.refresh
    if ledger.generations or retention.too_old(pool, limits).any() or retention.excess(pool, limits):
        _writable(pool, ledger, settings)
    if ledger.next_folder.exists() and ledger.due:
        log.info(
            "Generation %s was stopped, and goes on. Later traffic waits for the next refresh.",
            ledger.next_folder.name,
        )
    else:
        if not ledger.due:
            retention.trim(pool, limits, seen)
        with Arrivals(pool, traffic, seen) as arrivals:
            stop = _take_in(pool, ledger, settings, arrivals, force, result)
            summary = None if stop else arrivals.summary
    if not stop:
        learned = ledger.learned
        pending = pool.index.column(lambda kind: kind.intake > learned and not kind.replay)
        if stop := shortage(pool.index, pending & pool.usable() & (pool.holdings.reply_tokens > 1), 1):
            ledger.due = ledger.current is None
            ledger.save()
    if stop:
        return result | {"outcome": stop.outcome, "reason": stop.reason} | stop.figures
    findings = next_generation(pool, ledger, summary, rendezvous)["findings"]
    made = ledger.generations[-1]
    retention.trim(pool, limits, seen)
    figures = {name: getattr(made, name) for name in ("before", "after", "old_before", "old_after", "reason")}
    return (
        result
        | figures
        | {"outcome": made.status, "promoted": made.status == "promoted", "findings": findings}
    )


@waiting("`refresh` to finish")
def refresh(
    run: Location,
    *,
    traffic: Locations = (),
    deploy: str | Sequence[str] = (),
    force: bool = False,
    restore: int | None = None,
    recipe: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Continue the run's head on the traffic that it has not seen, and promote the result if it is better.

    `head` is the folder to serve, and is put into the servers in `deploy`. `restore` only makes a kept generation
    current. Calling it again resumes.
    """
    if restore is not None and (listed(traffic) or force or options.get("target")):
        raise InputError("--restore trains nothing", "Leave out --traffic, --target and --force.")
    if restore is None and not (listed(traffic) or force or options.get("target") or listed(deploy)):
        raise InputError("No traffic was given", "Pass --traffic PATH.")
    folder = StoredRun.existing(run, unsettled=True).folder
    with ExitStack() as stack:
        rendezvous = stack.enter_context(outside_launcher(folder))
        if rendezvous and rendezvous.rank:
            return {}
        stack.enter_context(locked(folder))
        move_in(folder)
        stored, ledger = StoredRun(folder), Ledger.of(folder)
        settings = refresh_settings(recipe, options, stored, ledger)
        if not ledger.generations:
            current_report(folder)
        if restore is None or stored.training_began:
            restore_head(stored)
        doors = stack.enter_context(doors_of(listed(deploy)))

        result: dict[str, Any] = {"promoted": False, "before": None, "after": None, "findings": []}
        if restore is not None:
            lineage.restore(stored, ledger, restore)
            result |= {"outcome": "restored", "reason": ""}
        else:
            settings = in_served_shape(settings, doors)
            _follow_the_target(stored, ledger, settings, named=bool(options.get("target")))
            result |= despite_damage(
                lambda: _refresh(folder, settings, traffic, force, rendezvous), folder, rendezvous
            )

        if (ledger := Ledger.of(folder)).generations:
            lineage.prune(ledger, settings.refresh.keep_generations)
            write_history(StoredRun(folder), ledger, settings)
        result |= {"generation": ledger.current, "generations": generations_of(ledger)}
        result |= {
            "head": ledger.current and str(folder / "head"),
            "report": ledger.current and str(folder / "report.html"),
        }
        if doors and ledger.current:
            for door in doors:
                door.look()  # Training may have taken hours.
            with packed(folder / "head", None) as parcel:
                deployed = Rollout(parcel, settings.deploy).to(doors)
            result |= deployed | {"findings": result["findings"] + deployed["findings"]}
        return result
