"""`forget`: erase conversations from a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.progress import log, waiting
from eagle_train.recipe.options import Location, listed
from eagle_train.run.folder import INCUMBENT_FOLDER, StoredRun, locked
from eagle_train.run.status import set_training_aside
from eagle_train.store.keys import as_text
from eagle_train.teacher.served.managed import STATES_FOLDER


@waiting("`forget` to finish")
def forget(run: Location, conversations: str | Sequence[str]) -> dict[str, Any]:
    """Erase the replies and states of conversations, by id, and keep them out of this run from now on."""
    folder, ids = StoredRun.existing(run).folder, set(listed(conversations))
    with locked(folder):
        opened = StoredRun(folder)
        index, names = opened.index, opened.index.names()
        chosen = {at: name for at, name in enumerate(names) if name in ids or name.partition("~")[0] in ids}
        known = (alias for name in chosen.values() for alias in (name, name.partition("~")[0]))
        if unknown := ids.difference(opened.state.forgotten, known):
            raise InputError(
                f"{run} has no conversation {min(unknown)}", "`ingest` writes each conversation's id."
            )
        rows = np.isin(index.conversation, list(chosen))
        erased, kept = list(as_text(index.keys[rows])), index.only(~rows)
        opened.upgrade()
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
    return {"conversations": len(chosen), "requests": len(erased)}
