"""A reply in the making, and the states that it has produced."""

import torch
from torch import Tensor

from eagle_train.ops.sampling import Turn
from eagle_train.records import Features, Sample
from eagle_train.target.tensors import TargetTensors
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.jobs import Job


class Decoding:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.generator = torch.Generator().manual_seed(job.seed)
        self.reply: list[int] = []
        self.stopped = self.broken = False
        self._aux: list[Tensor] = []
        self._teacher: list[tuple[Tensor, ...]] = []

    @property
    def tokens(self) -> list[int]:
        return self.job.prompt + self.reply

    @property
    def done(self) -> bool:
        return self.stopped or self.broken or len(self.reply) >= self.job.max_tokens

    @property
    def turn(self) -> Turn:
        return Turn(self.job.sampling, self.job.prompt, self.reply, self.generator)

    def advance(self, aux: Tensor, token: int, teacher: tuple[Tensor, ...]) -> None:
        """`aux` has the newly fed rows; `teacher` has the last row's top id, its log-probability and its final state."""
        if not teacher[1].isfinite():
            self.broken = True
            return
        self._aux.append(aux.clone())
        self._teacher.append(tuple(x.clone() for x in teacher))
        self.reply.append(token)
        self.stopped = self.tokenizer.ends_reply(self.reply, self.job.sampling.stop)

    def result(self, target: TargetTensors) -> tuple[Sample, Features]:
        sample = Sample(self.job.key, self.job.prompt, self.reply, cut=not self.stopped)
        ids, logprobs, final = (torch.stack(column) for column in zip(*self._teacher, strict=True))
        head = sample.key, torch.tensor(sample.tokens), len(sample.prompt), (torch.cat(self._aux),)
        return sample, Features(*head, ids, logprobs, final, target.normaliser(final, ids, logprobs))
