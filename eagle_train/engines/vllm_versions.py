"""Which releases of vLLM serve a head, by their source."""

from collections.abc import Iterator, Sequence
from importlib.resources import files

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.kinds import SHIPPED, kind_of
from eagle_train.recipe import flags
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Finding, GroupedSpec
from eagle_train.target.spec import TargetSpec

OLDEST, NEWEST = 18, 36
"""The releases that have been read."""
ASSUMED = range(32, NEWEST + 1)
"""Where the version is not known."""
PIPELINES = 30
"""The first with a head on a pipeline."""
MODEL_TYPES_BEFORE_22 = dict.fromkeys(
    ("llama", "qwen", "minicpm", "gpt_oss", "hunyuan_vl", "hunyuan_v1_dense", "afmoe", "nemotron_h"), 18
) | {"deepseek_v2": 18, "deepseek_v3": 18, "kimi_k2": 18, "minimax_m2": 20, "gemma4": 20, "laguna": 21}
"""Those releases also need the model type to contain one of these, each from the release given."""
NAME_IT = "set server.vllm_version to the vLLM that will serve the head"

_TABLE = files("eagle_train.engines").joinpath("vllm_architectures.txt").read_text()
_SPANS = {name: spans for name, *spans in map(str.split, _TABLE.splitlines())}


def _releases_for(target: TargetSpec, args: Sequence[str]) -> list[int]:
    """Those that hand a head this target's aux states."""
    generic = flags.value_of(args, "--model-impl") == "transformers"
    spans = [f"{OLDEST}-{NEWEST}"] if generic else _SPANS.get(target.architecture, [])
    first = min([22, *(since for name, since in MODEL_TYPES_BEFORE_22.items() if name in target.model_type)])
    bounds = (map(int, span.split("-")) for span in spans)
    return [release for low, high in bounds for release in range(max(low, first), high + 1)]


def gives_no_states(target: TargetSpec, args: Sequence[str]) -> bool:
    return bool(target.architecture) and not _releases_for(target, args)


def _target_findings(title: str, target: TargetSpec, vllm: Vllm) -> Iterator[Finding]:
    have, release = _releases_for(target, vllm.args), vllm.release
    unread = release is not None and not OLDEST <= release <= NEWEST
    if (
        not target.architecture
        or (release is not None and release < OLDEST)
        or (unread and NEWEST not in have)
    ):
        known = f"eagle-train knows vLLM 0.{OLDEST} to 0.{NEWEST}" if unread else "its config names no class"
        message = f"It was not checked that vLLM serves a head for this target: {known}."
        yield Finding("not_run", "warning", message, "Start it with the head, and run `verify --server`.")
        return
    meant = ASSUMED if release is None else [min(release, NEWEST)]
    if not (lacking := [each for each in meant if each not in have]):
        return
    which = f"0.{lacking[0]}" + f" to 0.{lacking[-1]}" * (len(lacking) > 1)
    if have:
        fix = f"Serve it with vLLM 0.{have[0]} to 0.{have[-1]}, and {NAME_IT}."
    else:
        fix = (
            "Add --model-impl transformers to server.args, if vLLM's generic backend runs this model. "
            f"Or if a later vLLM has added it, {NAME_IT}."
        )
    message = f"vLLM {which} has no {title} for {target.architecture}, and fails to start with a head."
    yield Finding("engine_support", "error" if len(lacking) == len(meant) else "warning", message, fix)


def _head_findings(spec: HeadSpec, vllm: Vllm) -> Iterator[Finding]:
    features = kind_of(spec).vllm_features(spec)
    if names := " or ".join(name for name, first in features.items() if not vllm.since(first)):
        later = f"upgrade to 0.{max(features.values())}, and {NAME_IT}"
        fix = f"Train a new head with the `head` section's defaults. Or {later}."
        yield Finding(
            "engine_support", "error", f"vLLM {vllm.version} has no {names}, as this head needs.", fix
        )
    if flags.value_of(vllm.args, "--config") is not None:
        message = "The flags in the --config file of server.args were not checked."
        yield Finding(
            "not_run", "warning", message, "Put those for parallelism and sampling in server.args itself."
        )
    stages = flags.count_of(vllm.args, *flags.PIPELINE)
    if stages > 1 and not vllm.since(PIPELINES):
        message = f"vLLM {vllm.version} serves no head under pipeline parallelism."
        yield Finding("engine_support", "error", message, "Use tensor parallelism in server.args.")
    ranks = flags.count_of(vllm.args, *flags.TENSOR)
    keys = spec.attention.num_key_value_heads if isinstance(spec.attention, GroupedSpec) else 1
    if (
        spec.num_attention_heads % ranks
        or spec.intermediate_size % ranks
        or max(keys, ranks) % min(keys, ranks)
    ):
        message = (
            f"vLLM cannot split the head's {spec.num_attention_heads} attention heads, {keys} key heads "
            f"and MLP of width {spec.intermediate_size} over {ranks} tensor-parallel ranks."
        )
        fix = "In server.args, use a --tensor-parallel-size that divides them."
        yield Finding("engine_support", "error", message, fix)


def vllm_findings(spec: HeadSpec, target: TargetSpec, vllm: Vllm) -> list[Finding]:
    """An error keeps this vLLM from serving the head as it was trained."""
    if spec.kind in SHIPPED:  # It is served wherever its target is, and split as that is.
        return []
    return [*_target_findings(kind_of(spec).title, target, vllm), *_head_findings(spec, vllm)]
