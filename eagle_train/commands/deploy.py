"""`deploy`: put a head into running servers."""

from collections.abc import Mapping, Sequence
from typing import Any

from eagle_train.drafts.config import names_shipped
from eagle_train.errors import InputError
from eagle_train.progress import waiting
from eagle_train.recipe.options import Location, listed, resolve
from eagle_train.rollout.parcel import packed
from eagle_train.rollout.servers import Rollout, doors_of
from eagle_train.target.spec import target_of


@waiting("`deploy` to finish")
def deploy(
    head: Location,
    *,
    server: str | Sequence[str],
    target: Location | None = None,
    recipe: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Only the servers in `server` are changed, never a recipe's. `target` is needed only for its own MTP layer."""
    if not listed(server):
        raise InputError("No server was given", "Pass --server URL.")
    given = resolve(recipe, {"target": target, "settings": settings})
    owner = target_of(given) if names_shipped(head) else None
    with packed(head, owner) as parcel, doors_of(listed(server)) as doors:
        return Rollout(parcel, given.deploy).to(doors)
