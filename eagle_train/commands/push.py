"""`push`: publish a head that passes `verify`."""

from pathlib import Path
from typing import Any, Unpack

from eagle_train.commands.verify import verify
from eagle_train.drafts.config import read_head_config
from eagle_train.errors import InputError
from eagle_train.files import read_versioned
from eagle_train.hub.publish import publish
from eagle_train.hub.upload import check_access, destination
from eagle_train.progress import waiting
from eagle_train.recipe.options import Location, Options, resolve
from eagle_train.records import Finding
from eagle_train.run.folder import REPORT_VERSION, StoredRun, locked
from eagle_train.stages.restore import is_intact, restore_head
from eagle_train.target.repository import Repository
from eagle_train.target.spec import target_of


def _run_of(head: Repository) -> StoredRun | None:
    """The run whose own head this is."""
    folder = Path(head.name)
    return run if head.local and folder.name == "head" and (run := StoredRun(folder.parent)).exists else None


@waiting("`push` to finish")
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
    if run and not is_intact(run):
        with locked(run.folder):
            restore_head(run, mend=not dry_run)
    if run and recipe is None:
        inherited = run.recipe.flat("target") | {
            f"server.{key}": getattr(run.recipe.server, key) for key in ("args", "env")
        }
        inherited["server.vllm_version"] = run.recipe.server.vllm_version or run.state.vllm_version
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
    path = run and run.folder / "report.json"
    report = read_versioned(path, REPORT_VERSION) if path and path.exists() else None
    checked = [Finding(**finding) for finding in findings]
    return publish(head, settings, target_of(settings), checked, report, dry_run) | {"findings": findings}
