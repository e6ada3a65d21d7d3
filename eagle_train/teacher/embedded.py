"""The teacher in this process: continuous batching over transformers, keeping the states as it goes."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.errors import InputError
from eagle_train.ops.sampling import pick_all
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, Request, Sample, Skip, common_prefix
from eagle_train.target.model import CachedSequence, States, TargetModel, free_memory
from eagle_train.target.tensors import TargetTensors, summarise
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.decoding import Decoding
from eagle_train.teacher.interface import NOT_FINITE, Teacher, features_of, finite
from eagle_train.teacher.jobs import Job, JobMaker
from eagle_train.teacher.slots import Slots

CPU_BATCH, GPU_BATCH = 96, 256
CPU_CACHE_BYTES = 1 << 30
HEADROOM = 64
"""A sequence joins only if the batch could then grow by this many tokens, so that few are put back."""
SORTED_TOKENS = 1 << 18
"""Prompts are sorted in windows of this many tokens, so that neighbours share prefixes and lengths."""


class EmbeddedTeacher(Teacher):
    mode = "transformers"

    def __init__(self, recipe: Recipe, tensors: TargetTensors, aux_layers: tuple[int, ...]) -> None:
        self.recipe, self.tensors = recipe, tensors
        self.model = TargetModel(tensors.spec, recipe.target, aux_layers)
        self._last = CachedSequence(self.model)
        self._aux: Tensor | None = None
        self._check_output_layer()

    def _check_output_layer(self) -> None:
        states = CachedSequence(self.model).feed(list(range(8, 24)), logits=16)
        logits = states.logits.float().cpu()
        if (self.tensors.logits(states.final.cpu()) - logits).norm() > 0.02 * logits.norm():
            raise InputError(
                f"The output layer that was read for {self.tensors.spec.repository} does not reproduce the model's logits",
                "If its weights changed since the run began, use a new --out. Otherwise this model is not supported.",
            )

    def _prefill(self, tokens: list[int], fresh: int = 1) -> States:
        """Reuse what the last sequence shares with this one, but compute at least the last `fresh` rows."""
        shared = common_prefix(torch.tensor(self._last.tokens), torch.tensor(tokens[:-fresh]))
        self._last.rewind(shared)
        states = self._last.feed(tokens[shared:])
        aux = states.aux.cpu()
        self._aux = aux if self._aux is None else torch.cat([self._aux[:shared], aux])
        return States(self._aux, states.final[-fresh:], states.logits)

    def capture(self, samples: Iterable[Sample], *, top_only: bool = False) -> Iterator[Features | Skip]:
        for sample in samples:
            states = self._prefill(sample.tokens[:-1], fresh=len(sample.reply))
            features = features_of(sample, states.aux, None if top_only else states.final.cpu(), self.tensors)
            yield features if finite(features) else Skip(sample.key, NOT_FINITE)

    def generate(self, requests: Iterable[Request]) -> Iterator[Sample | Features | Skip]:
        spec = self.tensors.spec
        tokenizer = Tokenizer(spec, self.recipe.target.trust_remote_code)
        planned = map(JobMaker(tokenizer, self.recipe.generate, spec, spec.context).plan, requests)
        waiting: deque[Decoding] = deque()
        active: list[Decoding] = []
        slots = self._new_slots() if self.model.plain_cache else None
        while True:
            if not waiting:
                jobs = yield from _next_window(planned)
                waiting.extend(Decoding(job, tokenizer) for job in jobs)
            if not waiting and not active:
                return
            if slots is None:
                ended = [self._run_alone(waiting.popleft())]
            elif waiting and len(active) < slots.capacity(
                max(slots.width, len(waiting[0].tokens)) + HEADROOM
            ):
                ended = self._admit(waiting.popleft(), active, slots)
            else:
                while len(active) > slots.capacity(slots.width):
                    slots.drop(len(active) - 1)
                    waiting.appendleft(active.pop())
                ended = self._decode(active, slots)
            for sequence in ended:
                yield from sequence.results(self.tensors)

    def _new_slots(self) -> Slots:
        probe = CachedSequence(self.model)
        probe.feed([0])
        if self.model.device.type == "cpu":
            return Slots(probe.cache, CPU_BATCH, min(CPU_CACHE_BYTES, free_memory("cpu") // 2))
        return Slots(probe.cache, GPU_BATCH, free_memory(self.recipe.target.device) // 3)

    def _run_alone(self, sequence: Decoding) -> Decoding:
        """For targets with recurrent or indexed layers, whose caches cannot be batched."""
        cached = CachedSequence(self.model)
        while not sequence.done:
            _advance([sequence], cached.feed(sequence.tokens[len(cached.tokens) :]))
        return sequence

    def _admit(self, sequence: Decoding, active: list[Decoding], slots: Slots) -> list[Decoding]:
        tokens = sequence.tokens
        states = self._prefill(tokens)
        if sequence.reply:  # It was put back, and has the earlier rows already.
            states = replace(states, aux=states.aux[-1:])
        _advance([sequence], states)
        if sequence.done:
            return [sequence]
        slots.add(self._last.cache, len(tokens))
        active.append(sequence)
        return []

    def _decode(self, active: list[Decoding], slots: Slots) -> list[Decoding]:
        inputs = slots.begin_step()
        states = self.model.run(
            torch.tensor([sequence.reply[-1:] for sequence in active]), slots.cache, 1, **inputs
        )
        slots.end_step()
        _advance(active, states)
        ended = []
        for row in reversed(range(len(active))):
            if active[row].done:
                ended.append(active[row])
                slots.drop(row)
                active[row] = active[-1]
                active.pop()
        return ended


def _advance(sequences: list[Decoding], states: States) -> None:
    """The states' rows are split evenly among the sequences."""
    count = len(sequences)
    ids, logprobs = (x[:, 0].tolist() for x in summarise(states.logits)[:2])
    turns = [sequence.turn for sequence in sequences]
    greedy = all(turn.sampling.plain_greedy for turn in turns)
    tokens = ids if greedy else pick_all(states.logits, turns)
    aux, final = states.aux.cpu().chunk(count), states.final[-count:].cpu()
    for row, sequence in enumerate(sequences):
        sequence.advance(tokens[row], aux[row], final[row], ids[row], logprobs[row])


def _next_window(planned: Iterator[Job | Sample | Skip]) -> Generator[Sample | Skip, None, list[Job]]:
    """Returns the jobs. What needs no decoding is passed on at once, as it may be all of the traffic."""
    jobs, tokens = [], 0
    for item in planned:
        if isinstance(item, Job):
            jobs.append(item)
            tokens += len(item.prompt)
        else:
            yield item
        if tokens >= SORTED_TOKENS:
            break
    return sorted(jobs, key=lambda job: ((len(job.prompt) // 256).bit_length(), job.prompt))
