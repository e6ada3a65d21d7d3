"""Where vLLM or SGLang would not serve a head as it was trained."""

from dataclasses import replace
from pathlib import Path

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.config import locate
from eagle_train.drafts.kinds import kind_of
from eagle_train.engines.vllm_versions import NEWEST, vllm_findings
from eagle_train.errors import InputError
from eagle_train.recipe.vllm import RECENT, Vllm
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec

MOVE_ROPE = "Continue the head with --init and --set head.rope=target."


def engine_findings(
    spec: HeadSpec, target: TargetSpec, served_context: int | None = None, vllm: Vllm = RECENT
) -> list[Finding]:
    """A short context is an error where the served one is known."""
    findings = vllm_findings(spec, target, vllm) + [
        Finding("engine_support", "warning", f"SGLang {difference}.", "Serve this head with vLLM.")
        for difference in kind_of(spec).sglang_differences(spec, target)
    ]
    if spec.latent and spec.sliding_window:
        message = "vLLM ignores the sliding window of an MLA head."
        findings.append(
            Finding("engine_support", "warning", message, "Use head.attention=llama, or no window.")
        )
    if target.rope is None:
        why = target.rope_fault or "The target has no rope, and the engines' heads need one"
        message = f"{why}. This head has {spec.rope.parameters()}."
        findings.append(Finding("rope_choice", "info", message, "head.rope sets another."))
    elif not spec.rope.turns_like(target.rope):
        message = (
            f"The head's rope is {spec.rope.parameters()}, and the target's is {target.rope.parameters()}."
        )
        findings.append(Finding("rope_mismatch", "warning", message, MOVE_ROPE))
    context = min(spec.max_position_embeddings, spec.rope.reach or spec.max_position_embeddings)
    if context < (needed := served_context or target.context):
        message = f"The head's context is {context:,} tokens, and the target is served at {needed:,}."
        findings.append(
            Finding("context_too_short", "error" if served_context else "warning", message, MOVE_ROPE)
        )
    return findings


def config_findings(
    head: str | Path,
    spec: HeadSpec,
    target: TargetSpec,
    served_context: int | None = None,
    draft_context: int | None = None,
    vllm: Vllm = RECENT,
) -> list[Finding]:
    kind, place = kind_of(spec), locate(head, target)
    findings = kind.config_findings(place.json("config.json"), spec, target, vllm)
    findings += kind.place_findings(place, vllm)
    findings += engine_findings(spec, target, served_context, vllm)
    if draft_context and draft_context < (needed := served_context or target.context):
        message = (
            f"The draft is limited to {draft_context:,} tokens, and the target is served at {needed:,}. "
            "While one request is past that limit, vLLM can stop drafting for the whole batch."
        )
        findings.append(
            Finding("context_too_short", "error", message, "Remove max_model_len from --speculative-config.")
        )
    return findings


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
