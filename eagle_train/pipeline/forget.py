"""`forget`: erase conversations from a run."""

from collections.abc import Sequence
from typing import Any

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.pipeline.options import Location, listed
from eagle_train.pipeline.run import Run, locked
from eagle_train.progress import log
from eagle_train.teacher.served.managed import STATES_FOLDER


def forget(run: Location, conversations: str | Sequence[str]) -> dict[str, Any]:
    """Erase the replies and states of conversations, by id, and keep them out of this run from now on."""
    with locked(Run.existing(run).folder) as opened:
        ids, forgotten = set(listed(conversations)), opened.state["forgotten"]
        rows = [row for row in opened.rows if {row.conversation, row.conversation.partition("~")[0]} & ids]
        if (
            unknown := ids
            - {name for row in rows for name in (row.conversation, row.conversation.partition("~")[0])}
            - set(forgotten)
        ):
            raise InputError(
                f"{run} has no conversation {sorted(unknown)[0]}", "`ingest` writes each conversation's id."
            )
        keys = {row.key for row in rows}
        # Samples that the index no longer names cannot be told from this conversation's, so they go too.
        kept = {row.key for row in opened.rows} - keys
        opened.store.remove(set(opened.store.records) - kept)
        opened.journal.remove(set(opened.journal.entries) - kept)
        remove(opened.folder / STATES_FOLDER)
        earlier = opened.set_training_aside() if rows and opened.training_began else None
        opened.rows = [row for row in opened.rows if row.key in kept]
        opened.state["forgotten"] = sorted({*forgotten, *ids, *keys, *(row.conversation for row in rows)})
        opened.save()
    if earlier and earlier.exists():
        log.warning(
            "The head that was made with them is now in %s. Delete it, and run distill again for a new one.",
            earlier,
        )
    return {"conversations": len({row.conversation for row in rows}), "requests": len(keys)}
