"""speculators' side of `bench_acceptance.py`, run in its own environment: train a head on a file of samples.

The model, loss, optimizers and schedule are that package's defaults. So that a CPU does not hold it back, it
gets our choice of matrix product, and Muon works in float32.
"""

import itertools
import json
import random
import sys
import time
from argparse import Namespace

import torch
from peer_model import Peer, packed, positions
from speculators.train.optimizers import build_optimizers

from eagle_train.training.optimizer import orthogonalised

PACK, WARMUP = 1024, 0.01
"""Its own pack of 8,192 tokens would leave this little data only 20 steps an epoch."""
PASS = 384
"""On a CPU its mask is dense, so its blocks would score every key of a pack. It takes a pack in shorter passes."""


def packs(samples: list[dict], size: int, epoch: int) -> list[list[dict]]:
    return packed(random.Random(epoch).sample(samples, len(samples)), size)


def main(job: dict) -> None:
    torch.manual_seed(0)
    torch.optim._muon._zeropower_via_newtonschulz = lambda matrix, *_: orthogonalised(matrix)
    settings, samples = {"total_seq_len": PACK} | json.loads(job["settings"]), job["samples"]
    epochs, limit = settings.pop("epochs", None), settings.pop("seconds", None)
    peer = Peer(job["target"], job["layers"], job["draft_ids"], settings)
    optimizers, size = build_optimizers(peer.model, Namespace(**peer.flags)), settings["total_seq_len"]
    an_epoch, started, drawn, offered = len(packs(samples, size, 0)), time.perf_counter(), 0, 0
    for step, members in enumerate(pack for n in itertools.count() for pack in packs(samples, size, n)):
        seconds = time.perf_counter() - started
        done = seconds / limit if limit else step / (epochs * an_epoch)
        if done >= 1:
            break
        anchors = min(peer.flags["max_anchors"], positions(members))
        drawn, offered = drawn + anchors, offered + positions(members)
        peer.backward([members] if peer.kind == "eagle3" else packed(members, PASS), anchors)
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = peer.flags["lr"] * min(done / WARMUP, (1 - done) / (1 - WARMUP))
            optimizer.step()
            optimizer.zero_grad()
    peer.model.save_pretrained(job["out"])
    share = {} if peer.kind == "eagle3" else {"anchor_share": drawn / offered}
    print(json.dumps({"epochs": step / an_epoch, "steps": step, "seconds": seconds} | share))


if __name__ == "__main__":
    main(torch.load(sys.argv[1]))
