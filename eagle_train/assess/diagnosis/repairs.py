"""Try other aux layers, other rope settings, a token shift and a kind's own keys, and keep what surely helps."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from eagle_train.assess.diagnosis.trial import Bench, Trial, Wiring
from eagle_train.assess.figures import LOW_FIRST_DRAFT
from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.kinds import kind_of
from eagle_train.errors import InputError
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import Features
from eagle_train.target.spec import TargetSpec

ALL_LAYERS_UP_TO = 1 << 15
"""Values a token. A wider target gives only the layers near the head's and near the engines' default."""
SEARCH_SAMPLES, SEARCH_TOKENS = 8, 512
"""Short replies need more samples, or chance decides between layers that are nearly as good."""
CHANCE = 0.01
"""In the share of right first drafts. A layer on which a head hardly relies is not swapped for so little."""
OTHER_THETAS = 1e4, 1e6
SMALLEST_GAIN, SMALLEST_WHILE_POOR = 0.03, 0.15
"""A head that stays poor gains a little from any change that suits its errors."""


@dataclass(frozen=True)
class Experiment:
    kind: str
    """What was changed: `aux_layers`, `rope`, `shift`, or a key of `config.json` that the head's kind suspects."""
    value: Any
    before: Trial
    after: Trial

    @property
    def helps(self) -> bool:
        return self.after.beats(
            self.before, SMALLEST_WHILE_POOR if self.after.first < LOW_FIRST_DRAFT else SMALLEST_GAIN
        )


def _near(layers: tuple[int, ...], target: TargetSpec) -> list[tuple[int, ...]]:
    bases = [layers, *[target.engine_aux_layers] * (len(layers) == 3)]
    return [tuple(layer + offset for layer in base) for base in bases for offset in (0, -1, 1)]


def layers_to_try(spec: HeadSpec, target: TargetSpec) -> tuple[int, ...]:
    every = range(1, target.num_hidden_layers)
    near = {layer for layers in _near(spec.aux_layers, target) for layer in layers}
    narrow = len(every) * target.hidden_size <= ALL_LAYERS_UP_TO
    return tuple(sorted({*spec.aux_layers, *(layer for layer in every if narrow or layer in near)}))


def _search_layers(
    bench: Bench, samples: Sequence[Features], wiring: Wiring, target: TargetSpec
) -> tuple[int, ...]:
    """The usual mistakes, then one layer at a time, by first drafts alone."""
    tried: dict[tuple[int, ...], float] = {}
    k = bench.k if wiring.spec.drafts else 1  # Some block drafts have never seen a short block.

    def best_of(candidates: list[tuple[int, ...]]) -> tuple[int, ...]:
        for layers in candidates:
            if layers not in tried and len(set(layers) & set(bench.layers)) == len(layers):
                tried[layers] = bench.run(samples, wiring.changed(aux_layers=layers), k).first
        return max(tried, key=tried.__getitem__)

    best = best_of(_near(wiring.spec.aux_layers, target))
    for slot in reversed(range(len(best))):
        found = best_of([tuple(sorted((*best[:slot], layer, *best[slot + 1 :]))) for layer in bench.layers])
        best = found if tried[found] > tried[best] + CHANCE else best
    return best


def _other_ropes(spec: HeadSpec, target: TargetSpec) -> Iterator[RopeSpec]:
    own = spec.rope
    plain = RopeSpec(own.rope_theta, partial_rotary_factor=own.partial_rotary_factor)
    seen = [own]
    for rope in (target.rope, plain, *(replace(plain, rope_theta=theta) for theta in OTHER_THETAS)):
        with suppress(InputError):
            if rope and (rope := rope.for_latent_attention("") if spec.latent else rope) not in seen:
                seen.append(rope)
                yield rope


def _apart(samples: Sequence[Features], now: Trial) -> tuple[list[Features], list[Features], Trial]:
    """Where many values are tried, one is chosen on some samples, and judged on the others. `now`, on those."""
    by_length = sorted(samples, key=lambda sample: sample.prompt_length)
    tokens = accumulate(len(sample.top_ids) for sample in by_length)
    count = min(max(SEARCH_SAMPLES, sum(seen < SEARCH_TOKENS for seen in tokens)), len(samples) // 2)
    judges = {sample.key for sample in by_length[count:]}
    before = replace(now, scores=[scored for scored in now.scores if scored.key in judges])
    return by_length[:count], by_length[count:], before


def experiments(
    bench: Bench, samples: Sequence[Features], now: Trial, target: TargetSpec, settled: Container[str]
) -> Iterator[Experiment]:
    wiring, spec, (few, judges, before) = now.wiring, now.wiring.spec, _apart(samples, now)
    if "aux_layers" not in settled and len(bench.layers) > len(spec.aux_layers):
        layers = _search_layers(bench, few, wiring, target)
        if layers != spec.aux_layers:
            after = bench.run(judges, wiring.changed(aux_layers=layers))
            yield Experiment("aux_layers", list(layers), before, after)
    for rope in _other_ropes(spec, target) if "rope" not in settled else ():
        yield Experiment("rope", rope.parameters(), now, bench.run(samples, wiring.changed(rope=rope)))
    for shift in (-1, 1) if "shift" not in settled else ():
        yield Experiment("shift", shift, now, bench.run(samples, replace(wiring, shift=shift)))
    for key, specs in kind_of(spec).suspects(spec, target).items():
        if specs and key not in settled:
            lengths = {value: bench.run(few, replace(wiring, spec=specs[value])).length for value in specs}
            best = max(lengths, key=lengths.__getitem__)
            yield Experiment(key, best, before, bench.run(judges, replace(wiring, spec=specs[best])))


def repair(
    bench: Bench, samples: Sequence[Features], now: Trial, target: TargetSpec
) -> tuple[list[Experiment], list[Experiment], Trial]:
    """The first round's experiments; those that helped, each on top of the last; and the head after them."""
    helped = []
    first = latest = list(experiments(bench, samples, now, target, ()))
    while better := [each for each in latest if each.helps]:
        helped.append(best := max(better, key=lambda each: each.after.length - each.before.length))
        now = bench.run(samples, best.after.wiring)
        latest = list(experiments(bench, samples, now, target, {each.kind for each in helped}))
    return first, helped, now
