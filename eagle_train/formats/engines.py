"""Where vLLM or SGLang would not serve a head as it was trained."""

from importlib.resources import files

from eagle_train.formats.aux_ids import as_sglang_reads, nested_ids
from eagle_train.head.spec import GroupedSpec, HeadSpec
from eagle_train.records import Finding
from eagle_train.target.spec import TargetSpec

MOVE_ROPE = "Continue the head with --init and --set head.rope=target."
_LISTED = files("eagle_train.formats").joinpath("vllm_architectures.txt").read_text()
VLLM_TARGETS = dict(line.split() for line in _LISTED.splitlines())
"""The classes with the EAGLE-3 interface, and the first of vLLM 0.32 and 0.35 to have it. A wrapper and its
text-only twin can differ."""


def _sglang_differences(spec: HeadSpec, target: TargetSpec) -> list[str]:
    attention = spec.attention
    grouped = isinstance(attention, GroupedSpec)
    layers = as_sglang_reads(tuple(nested_ids(spec.aux_layers, target.architecture)), target)
    cases = {
        "ignores norm_before_residual": spec.norm_before_residual,
        "ignores the q, k and v biases": isinstance(attention, GroupedSpec) and attention.attention_bias,
        f"ignores the sliding window without --speculative-draft-window-size {spec.sliding_window}": spec.sliding_window,
        "refuses an MLA head of more than one layer": not grouped and spec.num_hidden_layers > 1,
        "refuses an MLA head without q_lora_rank": not isinstance(attention, GroupedSpec)
        and not attention.q_lora_rank,
        f"would read the aux layers as {list(layers)}": layers != spec.aux_layers,
        "has no EAGLE-3 for this target": target.model_type == "kimi_linear",
    }
    return [difference for difference, applies in cases.items() if applies]


def engine_findings(spec: HeadSpec, target: TargetSpec, served_context: int | None = None) -> list[Finding]:
    findings = [
        Finding("engine_support", "warning", f"SGLang {difference}.", "Serve this head with vLLM.")
        for difference in _sglang_differences(spec, target)
    ]
    if target.architecture and (since := VLLM_TARGETS.get(target.architecture)) != "0.32":
        message = (
            f"vLLM {'0.32 has' if since else '0.32 and 0.35 have'} no EAGLE-3 for {target.architecture}."
        )
        fix = (
            f"Use vLLM {since}."
            if since
            else "vLLM then fails to start with a head: check that yours has added it."
        )
        findings.append(Finding("engine_support", "warning", message, fix))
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
