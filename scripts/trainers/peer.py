"""speculators' side of `bench_train.py`, run in its own environment."""

import torch
from peer_model import build, inputs
from speculators.losses import resolve_loss_config
from worker import LAYERS, TARGET, samples_of, serve


def prepare(shape: dict):
    model = build(TARGET, LAYERS, torch.arange(shape["vocabulary"]), shape["steps"])
    samples, loss = samples_of(shape), resolve_loss_config("kl_div", "eager")

    def step(pack: int) -> None:
        model.zero_grad()
        count = max(1, pack // len(samples[0]["tokens"]))
        for first in range(0, len(samples), count):
            model(**inputs(samples[first : first + count]), ttt_steps=shape["steps"], loss_config=loss)[
                1
            ].backward()

    return step


serve(prepare)
