"""Train on drawn steps, in one process or on several ranks, and save the gradients and weights.

    python -m tests.support.drawn_steps FOLDER RANKS [CASE ...]

The cases depend on a seed alone. One start of DeepSpeed serves them all.
"""

import gc
import json
import os
import random
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

from eagle_train.drafts.block import forward
from eagle_train.drafts.block.head import BlockHead
from eagle_train.drafts.steps.network import CONTEXT_CHUNK
from eagle_train.ops import linear, loss
from eagle_train.ops.visibility import KEY_TILE, QUERY_TILE
from eagle_train.recipe.model import ComputeSettings
from eagle_train.records import Hyperparameters
from eagle_train.training import noise, optimizer
from eagle_train.training.backend import Backend
from eagle_train.training.loader import load_batches
from eagle_train.training.objective import Objective
from tests.support.blocks import DFLASH, DSPARK, MIXED
from tests.support.lengths import examples_of
from tests.support.synthetic import LATENT, SPEC, output_layer, random_head, random_tokens, sample

LOSS_CHUNK, NOISE_CHUNK, MICRO_BATCH = 64, 500, 40
ROWS = NOISE_CHUNK, KEY_TILE, CONTEXT_CHUNK
"""Thresholds on a batch's rows."""
LIVE_ROWS = 1, MICRO_BATCH, LOSS_CHUNK, QUERY_TILE
TIME_LIMIT = timedelta(seconds=321)
USERS_KEYS = (
    {},
    {"reduce_bucket_size": 700, "round_robin_gradients": True},
    {"reduce_bucket_size": 700, "overlap_comm": True},
    {"reduce_bucket_size": 2000, "offload_optimizer": {"device": "cpu"}},
    {"reduce_bucket_size": 300, "contiguous_gradients": False},
    {"reduce_bucket_size": 1500, "reduce_scatter": False, "parameter_alignment": True},
)
"""The head's matrices have 256 to 1,024 values, so some share a bucket and some pass it."""


@dataclass(frozen=True)
class Case:
    stage: int
    precision: str
    zero: dict
    head: dict
    method: Hyperparameters
    steps: list


def _item(chance, rows):
    live = chance.choice(LIVE_ROWS) + chance.randint(0, 1)
    rows = rows + chance.randint(0, 1) if rows else live + chance.randint(0, 30)
    return bytes([chance.random() < 0.3]) + chance.getrandbits(24).to_bytes(15), rows - live + 1, live


def _step(chance, longest):
    """With a sample alone, a rank is idle. A key has the sample's kind of teacher, and then its seed."""
    others = [_item(chance, chance.choice((0, 0, *ROWS[:2]))) for _ in range(chance.choice((0, 1, 2, 4)))]
    items = [_item(chance, longest), *others]
    step = examples_of([(at, *item[1:]) for at, item in enumerate(items)])
    return replace(step, key=np.array([item[0] for item in items], "V16"))


def draw_cases(seed=0):
    chance = random.Random(seed)
    for stage, precision, zero in product((1, 2), ("float32", "bfloat16"), USERS_KEYS):
        head = chance.choice(({}, {"fc_norm": True}, LATENT, {"sliding_window": 50}))
        method = Hyperparameters(
            optimizer=chance.choice(("muon", "adamw")),
            freeze_output=chance.random() < 0.5,
            max_grad_norm=0.5,
            noise=0.2,
            state_loss=2.0,
        )
        # Every case has a batch just past the context's chunk, and one at most as long.
        longest = chance.sample((CONTEXT_CHUNK + 1, chance.choice((0, CONTEXT_CHUNK - 1))), 2)
        yield Case(stage, precision, zero, head, method, [_step(chance, rows) for rows in longest])
    method = Hyperparameters(anchors=0.5, freeze_output=True, max_grad_norm=0.5, noise=0.2, state_loss=2.0)
    for stage, precision, head in (
        (1, "float32", {"spec": DFLASH, "own_mask": True} | MIXED),
        (2, "float32", {"spec": DSPARK} | LATENT),
        (2, "bfloat16", {"spec": DSPARK}),
    ):
        steps = [_step(chance, rows) for rows in (forward.CONTEXT_CHUNK + 1, forward.CONTEXT_CHUNK - 1)]
        yield Case(stage, precision, USERS_KEYS[1], head | {"head_class": BlockHead}, method, steps)


def _features(item):
    top, seed = int(item.key[:2], 16), int(item.key[2:], 16)
    reply = sample(random_tokens(item.supervised + 2, seed), 1, top=3 if top else None)
    tokens = torch.cat([torch.tensor(random_tokens(item.prompt_tokens - 1, seed + 1)).long(), reply.tokens])
    aux = torch.randn(len(tokens) - 1, SPEC.aux_width, generator=torch.Generator().manual_seed(seed))
    teacher = {"top_logprobs": reply.top_logprobs.float()}
    if reply.final is not None:
        teacher |= {"final": reply.final.bfloat16(), "log_norm": reply.log_norm.float()}
    return replace(reply, tokens=tokens, prompt_length=item.prompt_tokens, aux=(aux.bfloat16(),), **teacher)


def train(kind, case, config):
    """After each step: what rank 0 would save, and what every rank has. A first moment is made of gradients."""
    AcceleratorState._reset_state(True)
    config.write_text(json.dumps({"zero_optimization": case.zero}))
    compute = ComputeSettings(precision=case.precision, zero_stage=case.stage, deepspeed_config=str(config))
    head = random_head(dtype=torch.float32, **case.head)
    backend = kind(Objective(head, output_layer()[head.draft_ids].float(), case.method), compute)
    samples = {item.key: _features(item) for step in case.steps for item in step}
    source = SimpleNamespace(ahead=1, start=lambda keys: lambda: [samples[key] for key in keys])
    batches, results = load_batches(source, case.steps, 0, backend, MICRO_BATCH), []
    for number in range(1, len(case.steps) + 1):
        backend.optimizer.schedule(0.001, number)
        own, _, norm = backend.step(batches)
        saved = {name: value.clone() for name, value in backend.optimizer.export().items()}
        used = {f"used/{name}": value.detach().float().clone() for name, value in head.named_parameters()}
        results.append((saved, used | {"loss": backend.sum(own), "norm": norm.float()}))
    return backend, results


def work(rank, folder, ranks, indices):
    kind, cases = Backend, list(draw_cases())
    if ranks > 1:
        from eagle_train.training.zero import ZeroBackend, join_ranks

        kind = ZeroBackend
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        join_ranks(dist.FileStore(str(folder / f"store-{ranks}"), ranks), rank, ranks, TIME_LIMIT)
    outcome = {"cases": {}, "orthogonalised": {}}
    for index in indices or range(len(cases)):
        with patch.object(optimizer, "orthogonalised", wraps=optimizer.orthogonalised) as spy:
            backend, outcome["cases"][index] = train(
                kind, cases[index], folder / f"config-{ranks}-{rank}.json"
            )
        outcome["orthogonalised"][index] = [tuple(call.args[0].shape) for call in spy.call_args_list]
    if ranks > 1:
        group = backend.model.optimizer.dp_process_group
        outcome["seconds"] = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
        outcome["timed"] = backend.model.tput_timer.config.enabled
    torch.save(outcome, folder / f"outcome-{ranks}-{rank}.pt")


def main(folder, ranks, *indices):
    # At the head's width, the real values of these would need far longer samples.
    loss.CHUNK_LOGITS["cpu"], noise.CHUNK_VALUES, linear.SMALLEST_WEIGHT = 1, NOISE_CHUNK * SPEC.aux_width, 1
    if int(ranks) > 1:
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # Each rank would spend seconds on it.
    gc.freeze()  # DeepSpeed collects garbage many times at each start.
    arguments = Path(folder), int(ranks), list(map(int, indices))
    torch.multiprocessing.start_processes(work, arguments, int(ranks), start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
