"""`forget`: erase conversations from a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.progress import log, waiting
from eagle_train.recipe.options import Location, listed
from eagle_train.run.folder import INCUMBENT_FOLDER, StoredRun, locked
from eagle_train.run.ledger import Ledger
from eagle_train.run.seen import Seen
from eagle_train.run.status import set_training_aside
from eagle_train.stages.refresh import lineage
from eagle_train.stages.refresh.history import write_history
from eagle_train.stages.refresh.retarget import STAGING
from eagle_train.store.keys import as_text
from eagle_train.teacher.served.managed import STATES_FOLDER


def _from_generations(run: StoredRun, intakes: list[int]) -> None:
    remove(run.folder / STAGING)
    ledger = Ledger.of(run.folder)
    lineage.adopt(run, ledger)
    was, places = ledger.current, lineage.forget_intakes(run, ledger, intakes)
    write_history(run, ledger, run.recipe)
    if places:
        log.warning("The heads that learned from them are now in %s. Delete those.", ", ".join(places))
    if ledger.current != was:
        now = f"is generation {ledger.current} again" if ledger.current else "is gone"
        log.warning(
            "%s %s. The next refresh trains a new one, and servers keep theirs until it is deployed.",
            run.folder / "head",
            now,
        )


@waiting("`forget` to finish")
def forget(run: Location, conversations: str | Sequence[str]) -> dict[str, Any]:
    """Erase the replies and states of conversations, by id, and keep them out of this run from now on."""
    folder, ids = StoredRun.existing(run).folder, set(listed(conversations))
    with locked(folder):
        opened = StoredRun(folder)
        index, names = opened.index, opened.index.names()
        chosen = {at: name for at, name in enumerate(names) if name in ids or name.partition("~")[0] in ids}
        known = {alias for name in chosen.values() for alias in (name, name.partition("~")[0])}
        # A refreshed run's heads also learned from conversations that have left it.
        ever_had, intakes = Seen(opened).named(ids) if opened.refreshed else (set(), [])
        if unknown := ids.difference(opened.state.forgotten, known, ever_had):
            raise InputError(
                f"{run} has no conversation {min(unknown)}", "`ingest` writes each conversation's id."
            )
        opened.upgrade()
        if opened.refreshed:
            _from_generations(opened, intakes)
            Seen(opened).forget(ids)
        rows = np.isin(index.conversation, list(chosen))
        erased, kept = list(as_text(index.keys[rows])), opened.index.only(~rows)
        opened.store.tidy()
        opened.mend_tokens()
        # Samples that the index no longer names cannot be told from this conversation's, so they go too.
        opened.store.keep_only(kept.keys)
        remove(opened.folder / INCUMBENT_FOLDER)  # The next report asks the target for these again.
        opened.journal.keep_only(kept.keys)
        remove(folder / STATES_FOLDER)
        earlier = set_training_aside(opened) if erased and opened.training_began else None
        opened.index, opened.traffic = kept, None
        opened.state.forgotten = sorted({*opened.state.forgotten, *ids, *erased, *chosen.values()})
        opened.save()
    if earlier and earlier.exists():
        log.warning(
            "The head that was made with them is now in %s. Delete it, and run distill again for a new one.",
            earlier,
        )
    return {
        "conversations": len({*chosen.values(), *ever_had - known}),
        "requests": len(index.only(rows).own),
    }
