"""Our side of `bench_train.py`."""

import torch
from worker import LAYERS, RATE, TARGET, samples_of, serve

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.block.blocks import anchor_count
from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.config import design_head
from eagle_train.drafts.kinds import kind_of
from eagle_train.drafts.packing import pack
from eagle_train.recipe.model import HeadSettings
from eagle_train.records import Features, Hyperparameters
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import HeadOptimizer, Partition

PEERS_NORMS = {"norm_before_residual": True, "norm_before_fc": True, "fc_norm": False}


def features(key: str, sample: dict, teacher_rows: torch.Tensor) -> Features:
    final = sample["final"][sample["prompt"] - 1 :]
    top, log_norm = torch.zeros(len(final), 1), (final.float() @ teacher_rows.T).logsumexp(-1)
    return Features(
        key, sample["tokens"], sample["prompt"], (sample["aux"],), top.long(), top, final, log_norm
    )


def peers_settings(spec: HeadSpec, method: Hyperparameters) -> dict:
    """Those with which it builds the same head."""
    sizes = {
        "speculator_type": spec.kind,
        "num_layers": spec.num_hidden_layers,
        "num_key_value_heads": spec.attention.num_key_value_heads,
    }
    if not isinstance(spec, BlockSpec):
        return sizes | {"ttt_steps": method.unroll}
    return sizes | {name: getattr(spec, name) for name in ("block_size", "markov_rank", "mask_token_id")}


def prepare(shape: dict):
    tensors, ids = read_tensors(read_target(TARGET)), torch.arange(shape["vocabulary"])
    norms = PEERS_NORMS if shape["kind"] == "eagle3" else {}
    settings = HeadSettings(kind=shape["kind"], aux_layers=LAYERS, draft_vocab_size=len(ids), **norms)
    spec = design_head(settings, tensors.spec)
    method = Hyperparameters(
        unroll=shape["steps"], anchors=shape["anchors"], block_decay=shape["block_decay"], freeze_output=True
    )
    weights = {
        name: x.float() for name, x in kind_of(spec).new_weights(spec, tensors, ids, method, []).items()
    }
    head = kind_of(spec).head.around(spec, weights, tensors.embedding, ids)
    objective = Objective(head, tensors.output_rows(ids), method)
    samples = [features(str(at), x, objective.teacher_rows) for at, x in enumerate(samples_of(shape))]

    optimizer = HeadOptimizer(objective.trained(), head.inner(), method, Partition())
    optimizer.schedule(RATE, 1)

    def step() -> None:
        objective(pack(samples))[0].backward()
        torch.nn.utils.clip_grad_norm_(objective.trained().values(), method.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    return step, {
        "settings": peers_settings(spec, method),
        "anchor_count": sum(anchor_count(reply - 1, method) for _, reply in shape["samples"]),
        "trained": sum(weight.numel() for weight in objective.trained().values()),
    }


serve(prepare)
