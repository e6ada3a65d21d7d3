"""speculators' side of `bench_acceptance.py`, run in its own environment: train a head on a file of samples.

The model, loss, optimizers and schedule are that package's defaults. So that a CPU does not hold it back, it
gets our choice of matrix product, and Muon works in float32.
"""

import itertools
import json
import random
import sys
import time
from pathlib import Path

import torch
from peer_model import build, inputs
from speculators.losses import resolve_loss_config
from speculators.train.config.schema import OptimizerArgs
from speculators.train.optimizers import build_optimizers

sys.path.append(str(Path(__file__).parents[2]))
from eagle_train.ops.linear import Linear
from eagle_train.training.optimizer import orthogonalised

PACK, STEPS, WARMUP = 1024, 3, 0.01
"""Its own pack of 8,192 tokens would leave this little data only 20 steps an epoch."""


def packs(samples: list[dict], epoch: int) -> list[list[dict]]:
    filled: list[list[dict]] = [[]]
    for sample in random.Random(epoch).sample(samples, len(samples)):
        if filled[-1] and sum(len(member["tokens"]) - 1 for member in (*filled[-1], sample)) > PACK:
            filled.append([])
        filled[-1].append(sample)
    return filled


def main(job: dict) -> None:
    torch.manual_seed(0)
    torch.optim._muon._zeropower_via_newtonschulz = lambda matrix, *_: orthogonalised(matrix)
    model = build(job["target"], job["layers"], job["draft_ids"], STEPS)
    model.verifier_norm = torch.nn.Identity()  # The stored final states are already normed.
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
    defaults = OptimizerArgs()
    defaults.muon_lr = defaults.lr
    optimizers, loss = build_optimizers(model, defaults), resolve_loss_config("kl_div", "eager")
    an_epoch, started = len(packs(job["samples"], 0)), time.perf_counter()
    for step, members in enumerate(pack for n in itertools.count() for pack in packs(job["samples"], n)):
        seconds = time.perf_counter() - started
        done = seconds / job["seconds"] if "seconds" in job else step / (job["epochs"] * an_epoch)
        if done >= 1:
            break
        model(**inputs(members), ttt_steps=STEPS, loss_config=loss)[1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = defaults.lr * min(done / WARMUP, (1 - done) / (1 - WARMUP))
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(job["out"])
    print(json.dumps({"epochs": step / an_epoch, "seconds": seconds}))


main(torch.load(sys.argv[1]))
