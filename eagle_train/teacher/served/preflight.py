"""Check, before any long work, that the servers hold the recipe's target and emit the right states."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Sample
from eagle_train.target.model import Stream, TargetModel
from eagle_train.target.tensors import TargetTensors, wrong_tokens
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.served.probe import PROBE_TEXT, Probed

STATE_MARGIN = 0.1
"""The median relative distance from transformers' states. The next layer's are several times as far."""
MOST_TOO_LONG = 0.75
QUICK_TO_LOAD = 8 << 30
SAME_MODEL = "Give --target the very checkpoint that the server loads."
START_FROM_PLAN = "Start it with the command that `eagle-train plan` prints."


@dataclass(frozen=True)
class Columns:
    """Where the layers that we need lie in a server's states."""

    aux: list[int]
    final: int | None


def check_tokenizers(fleet: Sequence[Probed], recipe: Recipe, tensors: TargetTensors) -> None:
    spec = tensors.spec
    try:
        expected, whose = (
            Tokenizer(spec, recipe.target.trust_remote_code).encode(PROBE_TEXT),
            str(spec.repository),
        )
    except InputError as error:
        log.info("The server's tokenizer is not compared with the target's. %s.", error.cause)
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
) -> None:
    try:
        model = TargetModel(tensors.spec, recipe.target, layers, most_bytes=QUICK_TO_LOAD)
    except InputError:
        log.warning(
            "The stock connector does not record its layers, so it is taken on trust that %s extracts %s.",
            *(probed.server.url, list(layers)),
        )
        return
    expected = Stream(model).feed(probed.sample.tokens[:-1]).aux.float().cpu().view(states.shape)
    distance = (states - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not (distance.median(0).values <= STATE_MARGIN).all():
        raise InputError(
            f"The states from {probed.server.url} are not those of the layers {list(layers)}", START_FROM_PLAN
        )


def check_states(probed: Probed, recipe: Recipe, tensors: TargetTensors, layers: tuple[int, ...]) -> Columns:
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
    emitted = probed.states.layers or [*layers, last][:count]
    if len(emitted) != count or not set(layers) <= set(emitted):
        found = f"the layers {probed.states.layers}" if probed.states.layers else f"{count} layers"
        raise InputError(
            f"{url} extracts {found}, and the head needs {list(layers)} and then {last}", START_FROM_PLAN
        )
    columns = Columns(
        [emitted.index(layer) for layer in layers], emitted.index(last) if last in emitted else None
    )
    if columns.final is not None:
        final = tensors.normed(states[len(probed.sample.prompt) - 1 :, columns.final])
        check_top_tokens(url, probed.sample, final, tensors)
    elif recipe.server.top_logprobs is False:
        raise InputError(
            f"{url} does not extract the final state, layer {last}",
            f"{START_FROM_PLAN} Or unset server.top_logprobs.",
        )
    if probed.states.layers is None:
        _compare_with_transformers(probed, states[:, columns.aux], recipe, tensors, layers)
    return columns


def check_context(too_long: int, sampled: int, context: int, recipe: Recipe) -> None:
    cause = f"{too_long} of {sampled} sampled prompts do not fit the server's context of {context:,} tokens"
    fix = "Raise its --max-model-len."
    if too_long > MOST_TOO_LONG * sampled:
        raise InputError(cause, fix)
    if too_long:
        log.warning("%s, and such requests are skipped. %s", cause, fix)
    if context <= recipe.generate.max_tokens:
        log.warning(
            "The server's context of %d tokens may cut replies before --max-tokens does. %s", context, fix
        )
