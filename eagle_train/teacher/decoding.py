"""A reply in the making, and the states that it has produced."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from eagle_train.ops.sampling import Turn
from eagle_train.records import Features, Sample, Skip, TopLogprobs
from eagle_train.target.tensors import TargetTensors
from eagle_train.target.tokenizer import Tokenizer
from eagle_train.teacher.interface import NOT_FINITE, features_of, finite
from eagle_train.teacher.jobs import Job


class Decoding:
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self.tokenizer = job, tokenizer
        self.generator = torch.Generator().manual_seed(job.seed)
        self.reply: list[int] = []
        self.stopped = self.broken = False
        self._aux: list[Tensor] = []
        self._final: list[Tensor] = []
        self._top = TopLogprobs([], [])

    @property
    def tokens(self) -> list[int]:
        return self.job.prompt + self.reply

    @property
    def done(self) -> bool:
        return self.stopped or self.broken or len(self.reply) >= self.job.max_tokens

    @property
    def turn(self) -> Turn:
        return Turn(self.job.sampling, self.job.prompt, self.reply, self.generator)

    def advance(self, token: int, aux: Tensor, final: Tensor, top_id: int, top_logprob: float) -> None:
        """`aux` has the newly fed rows, and the rest is of the last of them."""
        if not math.isfinite(top_logprob):
            self.broken = True
            return
        self._aux.append(aux.clone())
        self._final.append(final.clone())
        self._top.ids.append([top_id])
        self._top.logprobs.append([top_logprob])
        self.reply.append(token)
        self.stopped = self.tokenizer.ends_reply(self.reply, self.job.sampling.stop)

    def results(self, target: TargetTensors) -> list[Sample | Features | Skip]:
        if not self.broken:
            sample = Sample(
                self.job.key, self.job.prompt, self.reply, not self.stopped, None, bool(self.job.constraints)
            )
            aux, final = torch.cat(self._aux), torch.stack(self._final)
            if finite(features := features_of(replace(sample, top=self._top), aux, final, target)):
                return [sample, features]
        return [Skip(self.job.key, NOT_FINITE)]
