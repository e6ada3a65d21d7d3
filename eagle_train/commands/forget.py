"""`forget`: erase conversations from a run."""

from collections.abc import Sequence
from typing import Any

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.progress import log
from eagle_train.recipe.options import Location, listed
from eagle_train.run.folder import StoredRun, locked
from eagle_train.run.status import set_training_aside
from eagle_train.teacher.served.managed import STATES_FOLDER


def forget(run: Location, conversations: str | Sequence[str]) -> dict[str, Any]:
    """Erase the replies and states of conversations, by id, and keep them out of this run from now on."""
    folder, ids = StoredRun.existing(run).folder, set(listed(conversations))
    with locked(folder):
        opened = StoredRun(folder)
        names = {each.key: {each.conversation, each.conversation.partition("~")[0]} for each in opened.index}
        erased = {each.key: each.conversation for each in opened.index if names[each.key] & ids}
        if unknown := ids.difference(opened.state.forgotten, *(names[key] for key in erased)):
            raise InputError(
                f"{run} has no conversation {min(unknown)}", "`ingest` writes each conversation's id."
            )
        # Samples that the index no longer names cannot be told from this conversation's, so they go too.
        kept = names.keys() - erased.keys()
        opened.store.remove(set(opened.store.records) - kept)
        opened.journal.remove(set(opened.journal.entries) - kept)
        remove(folder / STATES_FOLDER)
        earlier = set_training_aside(opened) if erased and opened.training_began else None
        opened.index = [each for each in opened.index if each.key in kept]
        opened.state.forgotten = sorted({*opened.state.forgotten, *ids, *erased, *erased.values()})
        opened.save()
    if earlier and earlier.exists():
        log.warning(
            "The head that was made with them is now in %s. Delete it, and run distill again for a new one.",
            earlier,
        )
    return {"conversations": len(set(erased.values())), "requests": len(erased)}
