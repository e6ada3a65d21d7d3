"""Runs of any size, made by the product's own commands with a teacher that draws its tokens and states."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from scale.estimate import Writer, save_target

import eagle_train
from eagle_train.records import Features, Request, Sample, Skip
from eagle_train.teacher.interface import Teacher
from eagle_train.training.loop import Trainer

VOCAB, WIDTH, TURNS, SYSTEM_TOKENS = 160_000, 8, 20, 100
STATES = torch.randn(1 << 17, 3 * WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()


@lru_cache(256)
def tokens_of(text: str) -> np.ndarray:
    """One for each word. They are uniform, which is the worst case for compression."""
    return np.random.default_rng([zlib.crc32(text.encode()), len(text)]).integers(
        VOCAB, size=text.count(" ") + 1
    )


def features_of(sample: Sample) -> Features:
    tokens, rows = torch.from_numpy(np.array(sample.tokens)), len(sample.reply)
    teacher = tokens[-rows:, None], torch.zeros(rows, 1), STATES[:rows, :WIDTH], torch.full((rows,), 13.0)
    return Features(sample.key, tokens, len(sample.prompt), (STATES[: len(tokens) - 1],), *teacher)


class Drawn(Teacher):
    """Its reply is never the logged one, so the next turn branches off before it, as in a real run."""

    mode = "synthetic"

    def generate(self, requests: Iterable[Request]) -> Iterator[Sample | Features | Skip]:
        for request in requests:
            prompt = np.concatenate([tokens_of(message["content"]) for message in request.messages]).tolist()
            yield (sample := Sample(request.key, prompt, tokens_of(request.key + " a" * 15).tolist()))
            yield features_of(sample)

    def capture(self, samples: Iterable[Sample]) -> Iterator[Features | Skip]:
        return map(features_of, samples)


class Reached(Exception):
    """Training would have taken its first step."""


def stop(_: Trainer) -> None:
    raise Reached


def save_narrow_target(folder: Path) -> None:
    save_target(folder, Writer())
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"hidden_size": WIDTH, "intermediate_size": WIDTH, "head_dim": WIDTH, "vocab_size": VOCAB})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@dataclass(frozen=True)
class Sessions:
    """Conversations of 20 turns, with one system prompt."""

    root: Path
    requests: int
    turn_tokens: int

    @property
    def folder(self) -> Path:
        return self.root / f"{self.requests}x{self.turn_tokens}"

    @property
    def distinct_tokens(self) -> int:
        """Of prompts and replies. No prompt has the last logged reply, which is half of a turn."""
        return (
            SYSTEM_TOKENS
            + self.requests * (self.turn_tokens + 16)
            - self.requests // TURNS * self.turn_tokens // 2
        )

    def _write_log(self) -> None:
        with self.folder.with_suffix(".jsonl").open("w") as log:
            for number in range(self.requests // TURNS):
                messages = [{"role": "system", "content": " ".join(["rule"] * SYSTEM_TOKENS)}]
                for at, role in enumerate(["user", "assistant"] * TURNS):
                    messages.append(
                        {"role": role, "content": f"{number}/{at}" + " and" * (self.turn_tokens // 2 - 1)}
                    )
                log.write(json.dumps({"id": f"session-{number}", "messages": messages}) + "\n")

    def train(self, at_the_first_step: Any = stop) -> None:
        """`train` with defaults, as far as its first step."""
        if not self.folder.with_suffix(".jsonl").exists():
            self._write_log()
        with (
            patch("eagle_train.stages.data.open_teacher", lambda *_: nullcontext(Drawn())),
            patch.object(Trainer, "run", at_the_first_step),
        ):
            try:
                eagle_train.train(
                    target=self.root / "target", traffic=self.folder.with_suffix(".jsonl"), out=self.folder
                )
            except Reached:
                return
        raise AssertionError("The run took no step.")
