"""A reply in the making, and the states that it has produced."""

import torch
from torch import Tensor

from eagle_train.ops.sampling import pick
from eagle_train.records import Features, Sample
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.jobs import Job


class Sequence:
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

    def advance(self, aux: Tensor, logits: Tensor, teacher: tuple[Tensor, ...]) -> None:
        """Choose the next token. `aux` has the newly fed rows; `teacher` has the last row's top id, its
        log-probability, its final state and its log-normaliser."""
        if not teacher[-1].isfinite():
            self.broken = True
            return
        self._aux.append(aux.clone())
        self._teacher.append(tuple(x.clone() for x in teacher))
        sampling = self.job.sampling
        self.reply.append(
            int(teacher[0])
            if sampling.plain_greedy
            else pick(logits, sampling, self.job.prompt, self.reply, self.generator)
        )
        self.stopped = self.tokenizer.ends_reply(self.reply, sampling.stop)

    def result(self) -> tuple[Sample, Features]:
        sample = Sample(self.job.key, self.job.prompt, self.reply, cut=not self.stopped)
        teacher = (torch.stack(column) for column in zip(*self._teacher, strict=True))
        return sample, Features(
            sample.key, torch.tensor(sample.tokens), len(sample.prompt), (torch.cat(self._aux),), *teacher
        )
