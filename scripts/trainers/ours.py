"""Our side of `bench_train.py`."""

import torch
from worker import LAYERS, TARGET, samples_of, serve

from eagle_train.drafts.config import design_head
from eagle_train.drafts.eagle3.head import Eagle3Head
from eagle_train.drafts.kinds import meta_head
from eagle_train.drafts.packing import pack
from eagle_train.drafts.start import random_weights
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import Features, Hyperparameters
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.training.objective import Objective


def prepare(shape: dict):
    tensors, ids = read_tensors(read_target(TARGET)), torch.arange(shape["vocabulary"])
    norms = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": False}
    spec = design_head(HeadSettings(aux_layers=LAYERS, draft_vocab_size=len(ids), **norms), tensors.spec)
    weights = {
        name: weight.float() for name, weight in random_weights(meta_head(spec), tensors, ids, 0).items()
    }
    head = Eagle3Head.around(spec, weights, tensors.embedding, ids)
    method = Hyperparameters(unroll=shape["steps"], step_decay=1.0, freeze_output=True)
    objective, samples = Objective(head, tensors.output_rows(ids), method), []
    for sample in samples_of(shape):
        final = sample["final"][sample["prompt"] - 1 : -1]
        top, log_norm = torch.zeros(len(final), 1), (final.float() @ objective.teacher_rows.T).logsumexp(-1)
        samples.append(
            Features(
                "",
                sample["tokens"],
                sample["prompt"],
                (sample["aux"][:-1],),
                top.long(),
                top,
                final,
                log_norm,
            )
        )

    def step() -> None:
        head.zero_grad()
        objective(pack(samples))[0].backward()

    return step


serve(prepare)
