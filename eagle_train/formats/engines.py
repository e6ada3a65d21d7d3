"""Where vLLM or SGLang would not serve a head as it was trained."""

from eagle_train.formats.aux_ids import as_sglang_reads, nested_ids
from eagle_train.formats.vllm_versions import RECENT, Vllm, vllm_findings
from eagle_train.head.spec import GroupedSpec, HeadSpec
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec

MOVE_ROPE = "Continue the head with --init and --set head.rope=target."


def _sglang_differences(spec: HeadSpec, target: TargetSpec) -> list[str]:
    attention = spec.attention
    grouped = isinstance(attention, GroupedSpec)
    layers = as_sglang_reads(tuple(nested_ids(spec.aux_layers, target.architecture)), target)
    cases = {
        "ignores norm_before_residual": spec.norm_before_residual,
        "ignores the q, k and v biases": isinstance(attention, GroupedSpec) and attention.attention_bias,
        "ignores the sliding window without --speculative-draft-window-size": spec.sliding_window,
        "refuses an MLA head of more than one layer": not grouped and spec.num_hidden_layers > 1,
        "refuses an MLA head without q_lora_rank": not isinstance(attention, GroupedSpec)
        and not attention.q_lora_rank,
        f"would read the aux layers as {list(layers)}": layers != spec.aux_layers,
        "has no EAGLE-3 for this target": target.model_type == "kimi_linear",
    }
    return [difference for difference, applies in cases.items() if applies]


def engine_findings(
    spec: HeadSpec, target: TargetSpec, served_context: int | None = None, vllm: Vllm = RECENT
) -> list[Finding]:
    findings = vllm_findings(spec, target, vllm) + [
        Finding("engine_support", "warning", f"SGLang {difference}.", "Serve this head with vLLM.")
        for difference in _sglang_differences(spec, target)
    ]
    if spec.latent and spec.sliding_window:
        message = "vLLM ignores the sliding window of an MLA head."
        findings.append(
            Finding("engine_support", "warning", message, "Use head.attention=llama, or no window.")
        )
    if target.rope is None:
        message = f"The target has no rope, and the engines' heads need one. This head has {spec.rope.parameters()}."
        findings.append(Finding("rope_choice", "info", message, "head.rope sets another."))
    elif not spec.rope.turns_like(target.rope):
        message = (
            f"The head's rope is {spec.rope.parameters()}, and the target's is {target.rope.parameters()}."
        )
        findings.append(Finding("rope_mismatch", "warning", message, MOVE_ROPE))
    context, needed = (
        min(spec.max_position_embeddings, spec.rope.reach or spec.max_position_embeddings),
        served_context or target.context,
    )
    if context < needed:
        message = f"The head's context is {context:,} tokens, and the target is served at {needed:,}."
        findings.append(Finding("context_too_short", "warning", message, MOVE_ROPE))
    return findings
