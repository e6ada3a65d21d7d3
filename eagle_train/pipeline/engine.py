"""The vLLM that will serve the head, and what it would make of it."""

from contextlib import closing
from dataclasses import replace

from eagle_train.assess.serving import version_of
from eagle_train.errors import InputError
from eagle_train.formats.vllm_versions import NEWEST, Vllm, release_of, vllm_findings
from eagle_train.head.spec import HeadSpec
from eagle_train.pipeline.run import Run
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.served.http import Server


def serving_vllm(recipe: Recipe, *runs: Run | None) -> Vllm:
    """The version that is named. Else the oldest of the servers' and of those that the runs have met, since
    replies may come from production, and states from a newer server."""
    settings = recipe.server
    if settings.vllm_version:
        return Vllm(settings.vllm_version, settings.args)
    versions = [run.state.get("vllm_version") for run in runs if run]
    for url in settings.urls:
        with closing(Server(url, settings.model_copy(update={"timeout": 10.0}))) as server:
            versions.append(version_of(server))
    known = [version for version in versions if release_of(version)]
    if settings.urls and not known:
        log.warning("No --server gave its version. Unless it is a recent one, set server.vllm_version.")
    return Vllm(min(known, key=lambda version: release_of(version) or 0, default=None), settings.args)


def refuse_what_needs_a_later_vllm(spec: HeadSpec, target: TargetSpec, vllm: Vllm) -> None:
    errors, later = (
        [finding for finding in vllm_findings(spec, target, each) if finding.severity == "error"]
        for each in (vllm, replace(vllm, version=f"0.{NEWEST}"))
    )
    if errors and not later:
        raise InputError(errors[0].message, errors[0].fix)


def for_any_engine(findings: list[Finding], vllm: Vllm) -> list[Finding]:
    """Where no vLLM is known, the head may be meant for SGLang, so what only vLLM lacks is no error."""
    return [
        replace(found, severity="warning")
        if (vllm.version, found.code, found.severity) == (None, "engine_support", "error")
        else found
        for found in findings
    ]
