"""A head as it is sent to servers, and whether a server's draft has room for it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.config import HeadConfig, locate, read_head_config
from eagle_train.drafts.folder import read_head
from eagle_train.drafts.kinds import SHIPPED
from eagle_train.errors import InputError
from eagle_train.files import sha256, write_json
from eagle_train.recipe.options import Location
from eagle_train.records import Finding
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.plugin.eagle_train_door import FILES

FROM_THE_TARGET = "rope", "max_position_embeddings", "normed_feedback"
"""vLLM takes these from the target or from its own code, for a layer that ships with the target."""
BORROWABLE = {"embed_tokens": "embedding", "lm_head": "output layer"}


def served_config(state: Mapping[str, Any]) -> HeadConfig:
    """That with which the server started. No swap changes it."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), state["config"])
        return read_head_config(folder, None)


@dataclass(frozen=True)
class Parcel:
    place: Repository
    config: HeadConfig
    files: dict[str, Path]
    digest: str
    holds: set[str]
    """Those of `BORROWABLE` that it has its own of."""

    @property
    def spec(self) -> HeadSpec:
        return self.config.spec

    def obstacle(self, state: Mapping[str, Any]) -> str | None:
        """Why that server cannot take it without a restart."""
        if not state:
            return "it was not started with server.swappable"
        if state["obstacle"]:
            return str(state["obstacle"])
        try:
            theirs, ours = served_config(state).spec, self.spec
        except InputError:
            return "its draft is of no kind that eagle-train reads"
        if theirs.kind != ours.kind:
            return f"its draft is {theirs.kind}, and this head is {ours.kind}"
        # A mask embedding is told by a file, and goes into a parameter that is always there.
        ignored = "own_mask", *FROM_THE_TARGET * (ours.kind in SHIPPED)
        for name in (field.name for field in fields(ours) if field.compare and field.name not in ignored):
            if getattr(theirs, name) != getattr(ours, name):
                return (
                    f"its draft's {name} is {getattr(theirs, name)}, and this head's is {getattr(ours, name)}"
                )
        if ours.kind not in SHIPPED and (lacking := sorted(set(state["owns"]) - self.holds)):
            return f"its draft has its own {BORROWABLE[lacking[0]]}, and this head borrows the target's"
        return None

    def findings(self, url: str, state: Mapping[str, Any]) -> list[Finding]:
        """For a server that can take it."""
        found, theirs = [], served_config(state).target_digest
        for name in sorted(self.holds - set(state["owns"])) if self.spec.kind not in SHIPPED else ():
            message = (
                f"{url} goes on using the target's {BORROWABLE[name]}, and not the one in the head's file."
            )
            found.append(Finding("embedding", "info", message, "If the two differ, restart it."))
        if (
            theirs
            and self.config.target_digest not in (None, theirs)
            and self.config.target != state["target"]
        ):
            message = f"The head is for {self.config.target}. {url} runs {state['target']}, and began with another's."
            found.append(
                Finding(
                    "wrong_target",
                    "warning",
                    message,
                    "If it still has the old target, restart it with the new one.",
                )
            )
        return found


@contextmanager
def packed(head: Location, target: TargetSpec | None) -> Iterator[Parcel]:
    """Every tensor is checked here, before any server is touched."""
    place = locate(head, target)
    stored = read_head(place, None, read_head_config(place, None))
    holds = {"embed_tokens"} if stored.own_embedding is not None else set()
    holds |= {"lm_head"} if "lm_head.weight" in stored.weights else set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = place
        # A target's checkpoint has the layer among much else.
        if not place.find(FILES[0]) or (
            stored.config.spec.kind in SHIPPED and "eagle_train" not in place.json("config.json")
        ):
            stored.write(Path(scratch, "head"))
            folder = Repository(str(Path(scratch, "head")))
        files = {name: path for name in FILES if (path := folder.find(name))}
        config = stored.config
        del stored
        yield Parcel(place, config, files, sha256(files[FILES[0]]) or "", holds)
