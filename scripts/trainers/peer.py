"""speculators' side of `bench_train.py`, run in its own environment."""

import torch
from peer_model import Peer, packed
from worker import LAYERS, RATE, TARGET, samples_of, serve


def prepare(shape: dict):
    peer, samples = (
        Peer(TARGET, LAYERS, torch.arange(shape["vocabulary"]), shape["settings"]),
        samples_of(shape),
    )

    def step(pack: int) -> None:
        peer.backward(packed(samples, pack), shape["anchor_count"])
        peer.update(RATE)

    return step, {
        "trained": sum(weight.numel() for weight in peer.model.parameters() if weight.requires_grad)
    }


serve(prepare)
