"""An MTP layer's arithmetic, against whole passes of transformers' own decoder layer."""

from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.folder import read_head
from eagle_train.drafts.packing import pack
from eagle_train.drafts.steps import network
from eagle_train.drafts.steps.unroll import unroll
from eagle_train.ops.attention import tiled_attention
from eagle_train.recipe.model import TargetSettings
from eagle_train.recipe.vllm import Vllm
from eagle_train.records import Hyperparameters, Sample
from eagle_train.target.model import CachedSequence, TargetModel
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.teacher.interface import features_of
from eagle_train.training.objective import Objective
from tests.support import mtp

PROMPT, STEPS = 9, 3
TOKENS = torch.randint(3, 300, (2, 15), generator=torch.Generator().manual_seed(0)).tolist()
TOKENS[1][:6] = TOKENS[0][:6]


def captured(tensors, rows=TOKENS, prompt=PROMPT):
    model = TargetModel(tensors.spec, TargetSettings(), (mtp.LAYERS,))
    for at, tokens in enumerate(rows):
        states, sample = (
            CachedSequence(model).feed(tokens[:-1]),
            Sample(str(at), tokens[:prompt], tokens[prompt:]),
        )
        yield features_of(sample, states.aux, states.final[prompt - 1 :], tensors)


def opened(target, version=None):
    tensors = read_tensors(read_target(target))
    return read_head("mtp", tensors, vllm=Vllm(version)).build(tensors), tensors


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "version"),
    [*((family, None) for family in mtp.FAMILIES), ("glm4_moe", "0.33"), ("glm4_moe", "0.34")],
)
def test_the_unroll_and_the_drafter_give_the_dense_logits(mtp_target, family, version):
    (head, tensors), target = opened(mtp_target(family), version), mtp_target(family)
    dense, samples = mtp.Dense(family, target, normed_feedback=version != "0.33"), list(captured(tensors))
    batch = pack(samples)
    assert len(batch.tokens) < 2 * 13, "the samples share a prefix"
    logits = head.lm_head(unroll(head, batch, STEPS, tiled_attention)).split(batch.lengths, 1)
    for key, ours in zip(batch.keys, logits, strict=True):
        tokens = TOKENS[int(key)]
        for at in (PROMPT, PROMPT + 2):
            expected = dense.logits(tokens, at, tokens[at + 1 : at + STEPS])
            torch.testing.assert_close(ours[:, at - PROMPT], expected, atol=2e-3, rtol=0)

    drafter, (aux,), seen = head.drafter(STEPS), samples[0].aux, 0
    for at in (PROMPT, PROMPT + 3):
        drafts = drafter.chain(aux[seen:at], TOKENS[0][seen + 1 : at + 1], STEPS, None, None).tokens[1:]
        assert drafts == dense.logits(TOKENS[0], at, drafts[:-1]).argmax(-1).tolist()
        seen = at


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_5_moe"])
@pytest.mark.parametrize("beyond", [0, 1], ids=["whole", "in chunks"])
def test_the_loss_and_its_gradients_are_the_dense_ones(mtp_target, monkeypatch, family, beyond):
    (head, tensors), dense = opened(mtp_target(family)), mtp.Dense(family, mtp_target(family))
    hyper, batch = (
        Hyperparameters(freeze_output=True, freeze_experts=False),
        pack(list(captured(tensors, TOKENS[:1]))),
    )
    monkeypatch.setattr(network, "CONTEXT_CHUNK", len(batch.tokens) - beyond)
    objective = Objective(head, tensors.output_rows(head.draft_ids), hyper)
    (loss := objective(batch)[0]).backward()

    tokens, shares = TOKENS[0], torch.tensor([1, 0.8, 0.64]) / 2.44
    theirs = {f"layer.mtp_block.{name}": x for name, x in dense.inner.layers[0].named_parameters()}
    outer = {
        "layer.enorm": dense.enorm,
        "layer.hnorm": dense.hnorm,
        "layer.eh_proj": dense.projection,
        "norm": dense.norm,
    }
    theirs |= {f"{name}.weight": x.requires_grad_() for name, x in outer.items()}
    teacher, expected = dense.model(torch.tensor([tokens])).logits[0].softmax(-1).detach(), 0
    for at in range(PROMPT, len(tokens) - 1):
        steps = min(STEPS, len(tokens) - 1 - at)
        log_q = dense.logits(tokens, at, tokens[at + 1 : at + steps]).log_softmax(-1)
        expected -= (teacher[at : at + steps] * log_q).sum(-1) @ shares[:steps]
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert objective.trained().keys() == theirs.keys()
    for name, weight in objective.trained().items():
        assert (weight.grad - theirs[name].grad).norm() <= 2e-3 * theirs[name].grad.norm() + 1e-6, name


@torch.no_grad()
def test_sparse_attention_is_matched_up_to_the_stated_context_and_not_past_it(mtp_target):
    (head, tensors), dense = (
        opened(mtp_target("glm_moe_dsa")),
        mtp.Dense("glm_moe_dsa", mtp_target("glm_moe_dsa")),
    )
    tokens = torch.randint(3, 300, (90,), generator=torch.Generator().manual_seed(1)).tolist()
    limit = head.spec.exact_context
    ours = head.lm_head(unroll(head, pack(list(captured(tensors, [tokens], limit))), 1, tiled_attention))[0]
    distances = [
        (ours[at - limit] - dense.logits(tokens, at, [])[0]).abs().max() for at in (limit, limit + 20)
    ]
    assert limit == 64 and distances[0] < 2e-3 and distances[1] > 0.05


def test_experts_and_their_router_are_frozen_by_default(mtp_target):
    head, _ = opened(mtp_target("deepseek_v3"))
    hyper = Hyperparameters(freeze_output=True)
    thawed = head.trained(replace(hyper, freeze_experts=False)).keys() - head.trained(hyper).keys()
    assert {name.partition("mlp.")[2] for name in thawed} == {
        "experts.gate_up_proj",
        "experts.down_proj",
        "gate.weight",
    }


def test_bfloat16_leaves_the_routers_bias_as_it_is(mtp_target):
    head, _ = opened(mtp_target("deepseek_v3"))
    before = head.layer.mtp_block.mlp.gate.e_score_correction_bias.clone()
    assert not before.bfloat16().float().equal(before)
    assert head.to(torch.bfloat16).layer.mtp_block.mlp.gate.e_score_correction_bias.equal(before)
    assert head.layer.eh_proj.weight.dtype == torch.bfloat16
