"""`push`: publish a head that passes `verify`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.files import read_versioned
from eagle_train.formats.config import read_head_config
from eagle_train.hub.card import without_paths, write_card
from eagle_train.hub.upload import check_access, destination, licence_of, upload
from eagle_train.pipeline.finish import REPORT_VERSION
from eagle_train.pipeline.options import Location, Options, resolve, target_of
from eagle_train.pipeline.run import Run
from eagle_train.pipeline.verify import verify
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.target.repository import Repository
from eagle_train.target.spec import TargetSpec
from eagle_train.target.weights import Checkpoint


def _run_of(head: Repository) -> Run | None:
    """The run whose own head this is."""
    folder = Path(head.name)
    return run if head.local and folder.name == "head" and (run := Run(folder.parent)).exists else None


def publish(
    head: Location,
    recipe: Recipe,
    target: TargetSpec,
    findings: Sequence[Mapping[str, str]],
    *,
    dry_run: bool = False,
) -> dict[str, Any]:
    """`findings` are those of the head's verification."""
    if error := next((f for f in findings if f["severity"] == "error" and f["code"] != "not_run"), None):
        raise EagleTrainError(
            f"The head fails `verify`, so it is not pushed. {error['message']}", error["fix"]
        )
    source, repo = Repository.at(head), destination(recipe.hub)
    run = _run_of(source)
    measured = run and run.folder / "report.json"
    report = read_versioned(measured, REPORT_VERSION) if measured and measured.exists() else None
    base_model = recipe.hub.base_model or ("" if target.repository.local else target.repository.name)
    licence = recipe.hub.license or (licence_of(base_model) if base_model else None)
    for key, value in {"base_model": base_model, "license": licence}.items():
        if not value:
            log.warning("The card has no %s. Set hub.%s to give it one.", key, key)
    card = write_card(repo, read_head_config(head, target), recipe, target, base_model, licence, report)
    config = json.dumps(without_paths(source.json("config.json"), base_model), indent=2) + "\n"
    files: dict[str, Path | bytes] = {"README.md": card.encode(), "config.json": config.encode()}
    files |= {name: source.require(name) for name in Checkpoint(source).files()}
    url, private, removed = (None, not recipe.hub.public, []) if dry_run else upload(recipe.hub, files)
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


def push(
    head: Location,
    repo: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    recipe: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Upload the head's own files and a card in one commit. The target is by default the one that the head names."""
    run = _run_of(Repository.at(head))
    if run and recipe is None:
        inherited = run.recipe.flat("target") | {
            f"server.{key}": getattr(run.recipe.server, key) for key in ("args", "env")
        }
        inherited["server.vllm_version"] = run.recipe.server.vllm_version or run.state.get("vllm_version")
        options["settings"] = inherited | dict(options.get("settings") or {})
    if resolve(recipe, options).target.model is None:
        options["target"] = read_head_config(head, None).target
        if not options["target"]:
            raise InputError("This head does not name its target", "Pass --target.")
    settings = resolve(recipe, options)
    settings = settings.changed(hub={"repo": repo, "public": public or settings.hub.public})
    destination(settings.hub)
    if not dry_run:
        check_access(settings.hub)
    findings = verify(head, recipe=recipe, **options)["findings"]
    return publish(head, settings, target_of(settings), findings, dry_run=dry_run) | {"findings": findings}
