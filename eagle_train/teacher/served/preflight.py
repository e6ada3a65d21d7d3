"""Check, before any long work, that the servers hold the recipe's target and emit the right states."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle_train.engines.command_checks import MORE_CONTEXT
from eagle_train.engines.command_lines import given_context
from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Sample
from eagle_train.target.model import CachedSequence, TargetModel
from eagle_train.target.spec import STREAM_VARIABLE, TargetSpec
from eagle_train.target.tensors import TargetTensors, wrong_tokens
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.served.probe import PROBE_TEXT, Probed

STATE_MARGIN = 0.1
"""The median relative distance from transformers' states. The next layer's are several times as far."""
MOST_TOO_LONG = 0.75
QUICK_TO_LOAD = 8 << 30
SAME_MODEL = "Give --target the very checkpoint that the server loads."
START_FROM_PLAN = "Start it with the command that `eagle-train plan` prints."
TOKENIZER, LAYERS, LOGITS = "the tokenizer", "the aux layers", "the rebuilt logits"
SUMS, STREAM = "the parallel layout", STREAM_VARIABLE


class Checks:
    """Which checks ran. One that failed has raised, and one counts as run only if it ran for every server."""

    def __init__(self) -> None:
        self._obstacles: dict[str, str | None] = {}

    def ran(self, check: str) -> None:
        self._obstacles.setdefault(check, None)

    def not_run(self, check: str, obstacle: str) -> None:
        self._obstacles[check] = obstacle

    @property
    def missed(self) -> str:
        return "; ".join(f"{check} ({obstacle})" for check, obstacle in self._obstacles.items() if obstacle)

    def tell(self) -> None:
        passed = ", ".join(check for check, obstacle in self._obstacles.items() if not obstacle)
        missed = self.missed
        (log.warning if missed else log.info)(
            "On the teacher's servers, checked: %s.%s These checks do not show that vLLM can serve the head.",
            *(passed or "only that they answer", f" Not checked: {missed}." if missed else ""),
        )


@dataclass(frozen=True)
class Columns:
    """Where the layers that we need lie in a server's states."""

    aux: list[int]
    final: int | None


def check_tokenizers(fleet: Sequence[Probed], recipe: Recipe, tensors: TargetTensors, checks: Checks) -> None:
    spec = tensors.spec
    try:
        expected, whose = (
            Tokenizer(spec, recipe.target.trust_remote_code).encode(PROBE_TEXT),
            str(spec.repository),
        )
        checks.ran(TOKENIZER)
    except InputError as error:
        checks.not_run(TOKENIZER, error.cause)
        expected, whose = fleet[0].sample.prompt, fleet[0].server.url
    for probed in fleet:
        if probed.sample.prompt != expected or max(probed.sample.tokens) >= spec.vocab_size:
            raise InputError(f"{probed.server.url} does not have the tokenizer of {whose}", SAME_MODEL)


def check_top_tokens(url: str, sample: Sample, final: Tensor, tensors: TargetTensors) -> None:
    """`sample` is greedy, so logits rebuilt from its final states must put its tokens on top."""
    if any(wrong_tokens(tensors.logits(final), sample.reply)):
        raise InputError(
            f"Logits rebuilt with the output layer of {tensors.spec.repository} do not give the tokens that {url} generates",
            f"{SAME_MODEL} An extraction server's last layer must be {tensors.spec.num_hidden_layers}.",
        )


def _compare_with_transformers(
    probed: Probed, states: Tensor, recipe: Recipe, tensors: TargetTensors, layers: tuple[int, ...]
) -> bool:
    """False if the target cannot be loaded quickly."""
    try:
        model = TargetModel(tensors.spec, recipe.target, layers, most_bytes=QUICK_TO_LOAD)
    except InputError:
        return False
    expected = CachedSequence(model).feed(probed.sample.tokens[:-1]).aux.float().cpu().view(states.shape)
    distance = (states - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not (distance.median(0).values <= STATE_MARGIN).all():
        raise InputError(
            f"The states from {probed.server.url} are not those of the layers {list(layers)}", START_FROM_PLAN
        )
    return True


def _check_settings(probed: Probed, recipe: Recipe, spec: TargetSpec, checks: Checks) -> None:
    """Those that change some targets' states, and none of their replies."""
    assert probed.states is not None
    url, file, stream = probed.server.url, probed.states, spec.stream(recipe.server.env)
    if spec.reduces_late and file.ranks_share_tokens:
        raise InputError(
            f"{url} emits one tensor-parallel rank's partial sums, in place of this target's states",
            START_FROM_PLAN,
        )
    if stream is not None and file.stream not in (None, stream):
        raise InputError(
            f"{url} runs with {STREAM_VARIABLE}={file.stream}, and the head would be served with {stream}",
            f'{START_FROM_PLAN} Or set that variable to "{file.stream}" in server.env.',
        )
    for check, applies, recorded in (
        (SUMS, spec.reduces_late, file.ranks_share_tokens),
        (STREAM, stream is not None, file.stream),
    ):
        if applies and recorded is None:
            checks.not_run(check, f"the connector of {url} does not record it")
        elif applies:
            checks.ran(check)


def check_states(
    probed: Probed, recipe: Recipe, tensors: TargetTensors, layers: tuple[int, ...], checks: Checks
) -> Columns:
    assert probed.states is not None
    url, spec, states = probed.server.url, tensors.spec, probed.states.states.float()
    count, last = states.shape[1], spec.num_hidden_layers
    if states.shape[2] != spec.hidden_size:
        raise InputError(
            f"{url} has states of width {states.shape[2]}, and the target's are {spec.hidden_size}",
            SAME_MODEL,
        )
    if not torch.isfinite(states).all():
        raise InputError(
            f"The states from {url} are not finite", "Serve the target in bfloat16, not float16."
        )
    emitted = probed.states.layers or sorted({*layers, last})[:count]
    if len(emitted) != count or not set(layers) <= set(emitted):
        found = f"the layers {probed.states.layers}" if probed.states.layers else f"{count} layers"
        raise InputError(
            f"{url} extracts {found}, and the head needs {list(layers)} and then {last}", START_FROM_PLAN
        )
    _check_settings(probed, recipe, spec, checks)
    has_final = last in emitted and spec.stream(recipe.server.env) != 0
    columns = Columns([emitted.index(layer) for layer in layers], emitted.index(last) if has_final else None)
    if columns.final is not None:
        final = tensors.normed(states[len(probed.sample.prompt) - 1 :, columns.final])
        check_top_tokens(url, probed.sample, final, tensors)
        checks.ran(LOGITS)
    elif recipe.server.top_logprobs is False:
        raise InputError(
            f"{url} does not extract the final state, layer {last}",
            f"{START_FROM_PLAN} Or unset server.top_logprobs.",
        )
    else:
        checks.not_run(LOGITS, f"{url} emits no final state")
    if probed.states.layers or _compare_with_transformers(
        probed, states[:, columns.aux], recipe, tensors, layers
    ):
        checks.ran(LAYERS)
    else:
        checks.not_run(
            LAYERS, f"the connector of {url} does not record them, so {list(layers)} is taken on trust"
        )
    return columns


def compare_contexts(fleet: Sequence[Probed], recipe: Recipe, spec: TargetSpec) -> None:
    plain = [probed.context for probed in fleet if not probed.states]
    served = min(plain or [given_context(recipe) or spec.context])
    for probed in fleet:
        if probed.context < min(served, spec.context):
            log.warning(
                "%s extracts states with a context of %s tokens, and the target is served with %s. "
                "Longer prompts are skipped, and stay so in this run. %s",
                *(probed.server.url, f"{probed.context:,}", f"{served:,}", MORE_CONTEXT),
            )


def check_context(too_long: int, sampled: int, context: int, recipe: Recipe) -> None:
    cause = f"{too_long} of {sampled} sampled prompts do not fit the server's context of {context:,} tokens"
    fix = "Raise its --max-model-len, or where that is auto, give it more GPU memory."
    if too_long > MOST_TOO_LONG * sampled:
        raise InputError(cause, fix)
    if too_long:
        log.warning("%s, and such requests are skipped. %s", cause, fix)
    if context <= recipe.generate.max_tokens:
        log.warning(
            "The server's context of %d tokens may cut replies before --max-tokens does. %s", context, fix
        )
