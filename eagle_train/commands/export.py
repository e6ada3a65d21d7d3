"""`export`: write any head again, in the flat or the speculators layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from eagle_train.drafts.config import locate, read_head_config
from eagle_train.drafts.folder import read_head
from eagle_train.drafts.interface import Layout
from eagle_train.drafts.kinds import kind_of
from eagle_train.errors import InputError
from eagle_train.progress import log, waiting
from eagle_train.recipe.options import Location
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors


def _embedding(target: Location) -> Tensor | None:
    """vLLM borrows the target's embedding, but the speculators package leaves an absent one random."""
    try:
        return read_tensors(read_target(target)).embedding
    except InputError as error:
        log.warning(
            "%s. Without its embedding, this head suits vLLM but not the speculators package.", error.cause
        )
        return None


@waiting("`export` to finish")
def export(
    head: Location, *, out: Location, layout: Layout = "flat", target: Location | None = None
) -> dict[str, Any]:
    """`target` is needed for a head that does not name its own."""
    if layout not in ("flat", "speculators"):
        raise InputError(f"There is no layout {layout!r}", "Use flat or speculators.")
    folder = Path(out).expanduser().resolve()
    spec = None if target is None else read_target(target)
    config = read_head_config(head, spec)
    kind = kind_of(config.spec)
    if not config.target_architecture and kind.config_needs_target(config.spec):
        raise InputError("How SGLang counts this head's aux layers depends on the target", "Pass --target.")
    config.as_json(layout)
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty", "Choose a new --out.")
        stored = read_head(locate(head, spec), None, config)
        if layout == "speculators" and stored.own_embedding is None and kind.speculators_needs_embedding:
            stored = replace(stored, own_embedding=_embedding(target or config.target))
        folder.parent.mkdir(parents=True, exist_ok=True)
        stored.write(folder, layout)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}", "Choose another --out.") from error
    return {"head": str(folder), "layout": layout, "aux_layers": list(config.spec.aux_layers)}
