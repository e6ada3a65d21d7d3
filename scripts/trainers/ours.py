"""Our side of `bench_train.py`."""

import torch
from worker import LAYERS, TARGET, samples_of, serve

from eagle_train.head.network import assemble
from eagle_train.pipeline.design import design_head
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import Features
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.training.method import Method
from eagle_train.training.objective import Objective
from eagle_train.training.packing import pack
from eagle_train.training.start import new_weights


def prepare(shape: dict):
    tensors, ids = read_tensors(read_target(TARGET)), torch.arange(shape["vocabulary"])
    norms = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": False}
    spec = design_head(HeadSettings(aux_layers=LAYERS, draft_vocab_size=len(ids), **norms), tensors.spec)
    head = assemble(spec, new_weights(spec, tensors, ids, 0), tensors.embedding, ids)
    method = Method(unroll=shape["steps"], step_decay=1.0, freeze_output=True)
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
