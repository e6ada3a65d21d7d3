"""The checks of a head that need no target to run. `verify`, `distill`, `diagnose` and `push` share them."""

from dataclasses import replace
from pathlib import Path

from eagle_train.formats.config import served_aux_findings, served_rope_findings
from eagle_train.formats.engines import engine_findings
from eagle_train.formats.folder import StoredHead
from eagle_train.formats.vllm_versions import RECENT, Vllm
from eagle_train.head.spec import HeadSpec
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec
from eagle_train.target.tensors import TargetTensors


def config_findings(
    head: str | Path,
    spec: HeadSpec,
    target: TargetSpec,
    served_context: int | None = None,
    draft_context: int | None = None,
    vllm: Vllm = RECENT,
) -> list[Finding]:
    """A short context is an error where the served one is known."""
    findings = served_aux_findings(head, spec, target) + served_rope_findings(head, spec, vllm)
    findings += [
        replace(finding, severity="error")
        if finding.code == "context_too_short" and served_context
        else finding
        for finding in engine_findings(spec, target, served_context, vllm)
    ]
    if draft_context and draft_context < (needed := served_context or target.context):
        message = (
            f"The draft is limited to {draft_context:,} tokens, and the target is served at {needed:,}. "
            "While one request is past that limit, vLLM can stop drafting for the whole batch."
        )
        findings.append(
            Finding("context_too_short", "error", message, "Remove max_model_len from --speculative-config.")
        )
    return findings


def weight_findings(stored: StoredHead, tensors: TargetTensors) -> list[Finding]:
    findings = []
    if stored.config.target_mark not in (None, tensors.mark):
        message = f"The head was trained on a checkpoint with other weights than {tensors.spec.repository}."
        findings.append(
            Finding("wrong_target", "warning", message, "Continue it on this target, with --init.")
        )
    if stored.own_embedding is not None and stored.config.spec.hidden_size == tensors.spec.hidden_size:
        message = "The head holds an embedding that is not the target's. vLLM uses it; SGLang does not."
        findings.append(
            Finding("embedding", "warning", message, "Remove it, unless the head was trained with it.")
        )
    return findings
