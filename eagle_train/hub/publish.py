"""Publish a head that has passed its checks: its own files and a card, in one commit."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eagle_train.drafts.config import locate, read_head_config
from eagle_train.drafts.kinds import kind_of
from eagle_train.errors import EagleTrainError, InputError
from eagle_train.hub.card import without_paths, write_card
from eagle_train.hub.upload import destination, licence_of, upload
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec
from eagle_train.target.weights import Weights


def publish(
    head: Location,
    recipe: Recipe,
    target: TargetSpec,
    findings: Sequence[Finding],
    report: Mapping[str, Any] | None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """`findings` are those of the head's verification."""
    if error := next((f for f in findings if f.severity == "error" and f.code != "not_run"), None):
        raise EagleTrainError(f"The head fails `verify`, so it is not pushed. {error.message}", error.fix)
    source, repo = locate(head, target), destination(recipe.hub)
    if source == target.repository:
        raise InputError(
            f"{source} is the whole target", "`export` writes its MTP layer to a folder of its own."
        )
    base_model = recipe.hub.base_model or ("" if target.repository.local else target.repository.name)
    licence = recipe.hub.license or (licence_of(base_model) if base_model else None)
    for key, value in {"base_model": base_model, "license": licence}.items():
        if not value:
            log.warning("The card has no %s. Set hub.%s to give it one.", key, key)
    stored = read_head_config(head, target)
    kind = kind_of(stored.spec)
    card = write_card(repo, stored, recipe, target, base_model, licence, report)
    config = json.dumps(without_paths(source.json("config.json"), base_model), indent=2) + "\n"
    files: dict[str, Path | bytes] = {"README.md": card.encode(), "config.json": config.encode()}
    files |= {name: source.require(name) for name in Weights(source).files()}
    files |= {name: path for name in kind.side_files if (path := source.find(name))}
    message = f"Add {kind.article} {kind.title} head"
    url, private, removed = (
        (None, not recipe.hub.public, []) if dry_run else upload(recipe.hub, files, message)
    )
    if private and recipe.hub.public:
        log.warning("%s was private, and stays so. Its settings on the Hub can change that.", repo.name)
    return {
        "repo": str(repo),
        "url": url,
        "private": private,
        "files": list(files),
        "removed": removed,
        "card": card,
    }
