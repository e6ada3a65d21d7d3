"""A run's generations on disk, and the one that `RUN/head` holds."""

import shutil
import time
from collections.abc import Collection

from eagle_train.assess.diagnosis.drift import current_report
from eagle_train.errors import InputError
from eagle_train.files import atomic, remove
from eagle_train.progress import log
from eagle_train.recipe.moments import DAY, date_of
from eagle_train.run.folder import StoredRun
from eagle_train.run.ledger import Generation, Ledger
from eagle_train.run.status import OTHER_OUTPUTS, set_training_aside
from eagle_train.stages.restore import publish_current
from eagle_train.traffic.times import as_text

REPORTS = "report.json", "report.html"


def new_generation(run: StoredRun, ledger: Ledger, made: float | None = None) -> Generation:
    number, target = len(ledger.generations) + 1, str(run.recipe.target.model)
    return Generation(
        number,
        ledger.current if number > 1 else None,
        ledger.intakes,
        as_text(int(made or time.time())),
        target,
    )


def adopt(run: StoredRun, ledger: Ledger) -> None:
    """What `distill` made becomes generation 1. After a kill at any point, this goes on from there."""
    first = ledger.folder(1)
    if not ledger.generations:
        report, made = current_report(run.folder), (run.folder / "head" / "config.json").stat().st_mtime
        first.mkdir(parents=True, exist_ok=True)
        with atomic(first / "head") as partial:
            shutil.copytree(run.folder / "head", partial)
        for name in REPORTS:
            if (run.folder / name).exists():
                shutil.copyfile(run.folder / name, first / name)
        ledger.generations.append(new_generation(run, ledger, made))
        ledger[1].after = report["acceptance_length"]
        ledger.note(1, 0, report.get("by_date") or [report | {"name": date_of(int(made // DAY))}])
        ledger.save()
    if run.training_began:
        today = int((run.folder / "start.json").stat().st_mtime // DAY)
        run.index, run.traffic = run.index.changed(lambda kind: kind._replace(day=kind.day or today)), None
        run.upgrade()
        for name in OTHER_OUTPUTS:
            if (run.folder / name).exists():
                (run.folder / name).rename(first / name)


def restore(run: StoredRun, ledger: Ledger, number: int) -> None:
    if not ledger.generations and number == 1:
        return
    if not ledger.is_kept(number):
        kept = [str(each.number) for each in ledger.generations if ledger.is_kept(each.number)]
        fix = f"Choose among {', '.join(kept)}." if kept else "Leave out --restore."
        raise InputError(f"{run.folder} has kept no generation {number}", fix)
    adopt(run, ledger)
    if ledger[number].status == "rejected":
        log.warning("Generation %d was not promoted. %s", number, ledger[number].reason)
    if ledger[number].target != run.recipe.target.model:
        log.warning(
            "Generation %d was trained for the run's earlier target, %s.", number, ledger[number].target
        )
    if number != ledger.current:
        remove(ledger.next_folder)  # It continues another head.
        ledger.current, ledger.due = number, False
        ledger.save()
    publish_current(run)


def prune(ledger: Ledger, keep: int) -> None:
    """Beside the current head, the newest that were promoted, and the last one if it was not."""
    promoted = [
        each.number
        for each in ledger.generations
        if each.status == "promoted" and each.number != ledger.current
    ]
    kept = {ledger.current, len(ledger.generations), *promoted[::-1][:keep]}
    for each in ledger.generations:
        folder = ledger.folder(each.number)
        if each.number not in kept:
            remove(folder)
        elif each.number > 1:
            for name in ("run.json", "index.json", "requests.npz", "start", "checkpoints"):
                remove(folder / name)


def forget_intakes(run: StoredRun, ledger: Ledger, intakes: Collection[int]) -> list[str]:
    """Set aside every head that learned from these, and say where. The newest other ancestor becomes current."""
    remove(ledger.next_folder)
    for each in ledger.generations:
        if intakes and each.intake >= min(intakes):
            each.status = "forgotten"
    current = ledger.current
    while current and not ledger.is_kept(current):
        current = ledger[current].parent
    if current != ledger.current:
        ledger.current, ledger.due = current, True
    ledger.save()
    publish_current(run)
    places = []
    for each in ledger.generations:
        folder = ledger.folder(each.number)
        if each.status == "forgotten" and folder.exists():
            places.append(str(set_training_aside(run, folder)))
            remove(folder)
        elif (folder / "report.html").exists() and "<h2>Sample replies" in (folder / "report.html").read_text(
            "utf-8"
        ):
            remove(folder / "report.html")
    return places
