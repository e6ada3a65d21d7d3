"""`refresh`: keep a run's head good as its traffic drifts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Unpack

from eagle_train.assess.diagnosis.drift import current_report
from eagle_train.errors import InputError
from eagle_train.progress import waiting
from eagle_train.recipe.options import Location, Locations, Options, listed
from eagle_train.rollout.parcel import packed
from eagle_train.rollout.servers import Rollout, doors_of, in_served_shape
from eagle_train.run.folder import StoredRun, locked
from eagle_train.run.ledger import Ledger
from eagle_train.run.settings import refresh_settings
from eagle_train.stages.launch import despite_damage, outside_launcher
from eagle_train.stages.refresh import lineage
from eagle_train.stages.refresh.cycle import Cycle, follow_the_target
from eagle_train.stages.refresh.history import generations_of, write_history
from eagle_train.stages.refresh.retarget import move_in
from eagle_train.stages.restore import restore_head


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
            follow_the_target(stored, settings, named=bool(options.get("target")))
            result |= despite_damage(
                lambda: Cycle(folder, settings, force=force).run(traffic, rendezvous), folder, rendezvous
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
