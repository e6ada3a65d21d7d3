"""A block draft's step as a GPU runs it, as far as a CPU can check."""

import copy
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import flex_attention

from eagle_train.drafts.block import forward
from eagle_train.drafts.packing import pack
from eagle_train.ops import flex, loss, select
from eagle_train.ops.attention import plain_attention, tiled_attention
from eagle_train.ops.compiling import for_any_size
from eagle_train.ops.visibility import Visibility
from eagle_train.records import Hyperparameters
from eagle_train.training import objective as objectives
from eagle_train.training.objective import Objective, kernel_for
from tests.support import fake_cuda
from tests.support.blocks import DFLASH, DSPARK, MIXED, random_block_head
from tests.support.synthetic import LATENT, output_layer, random_tokens, sample

METHOD = Hyperparameters(anchors=0.5, state_loss=1.0)
SYSTEM = random_tokens(300, 0)


def objective_of(spec=DSPARK, **changes):
    head = random_block_head(spec, torch.float32, **changes)
    return Objective(head, output_layer()[head.draft_ids].float(), METHOD)


def batch_of(*samples):
    batch = pack(samples)
    return replace(batch, final=batch.final.float(), log_norm=batch.log_norm.float())


def results(objective, batch):
    total = objective(batch)[0]
    return [total, *torch.autograd.grad(total, list(objective.trained().values()))]


@pytest.mark.parametrize("chunk", [forward.CONTEXT_CHUNK, 200], ids=["short", "recomputed"])
@pytest.mark.parametrize(
    ("spec", "changes"),
    [(DFLASH, MIXED | {"block_size": 16}), (DSPARK, MIXED | {"sliding_window": 260}), (DSPARK, LATENT)],
    ids=["least-window", "window-of-whole-blocks", "mla"],
)
def test_the_fused_step_equals_the_plain_one_and_never_waits(monkeypatch, spec, changes, chunk):
    monkeypatch.setattr(forward, "CONTEXT_CHUNK", chunk)
    plain = objective_of(spec, **changes)
    plain.kernel, fused, waits = plain_attention, copy.deepcopy(plain), []
    batch = batch_of(sample(SYSTEM + random_tokens(150, 1), 330), sample([*SYSTEM, 1, 2, 3], 280, top=3))
    want = results(plain, batch)
    with fake_cuda.pretended() as record, monkeypatch.context() as patch:
        fused.to(fake_cuda.GPU).fuse()
        assert fused.kernel is flex.fused_attention
        fused.kernel, batch = flex.FusedAttention(most_elements=0), batch.to(fake_cuda.GPU)
        patch.setattr(fake_cuda._Stream, "synchronize", waits.append)
        record.counts.clear()
        got = results(fused, batch)
        assert not record.counts["host reads"] and not waits and not record.faults
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_one_trace_serves_every_size_and_window_and_one_more_the_full_layers(monkeypatch):
    counter = CompileCounter()
    torch._dynamo.reset()
    traced = for_any_size(flex_attention, counter)
    monkeypatch.setattr(flex, "_kernel", lambda compiled: traced)
    for length, prompt, window in (300, 1, 140), (7, 3, 17), (700, 300, 256), (258, 130, 4096):
        batch = pack([sample(random_tokens(length, 0), prompt)])
        rows, ahead = batch.live.repeat_interleave(2), torch.tensor([1, 16]).repeat(len(batch.live))
        q, k, v = torch.randn(len(rows), 4, 16), *torch.randn(2, len(batch.ends), 2, 16)
        for each in (window, ahead), (window, None), (None, ahead):
            view = Visibility(rows, batch.ends, batch.positions, *each)
            torch.testing.assert_close(flex.fused_attention(q, k, v, view), plain_attention(q, k, v, view))
    assert counter.frame_count == 2


def test_the_check_at_start_up_compiles_all_that_the_loss_needs(monkeypatch):
    counter, objective = CompileCounter(), objective_of()
    torch._dynamo.reset()
    monkeypatch.setattr(
        objectives, "loss_for", lambda *where: select.checked_loss(loss.compiled_row_loss(counter), *where)
    )
    objective.fuse()
    at_start_up = counter.frame_count
    for length, prompt, top in (30, 9, None), (3, 1, None), (200, 2, 3), (26, 20, None):
        results(objective, batch_of(sample(random_tokens(length, 0), prompt), sample([1, 2, 3], 1, top=top)))
    assert counter.frame_count == at_start_up == 2


def measures_from_the_row(q, k, v, view):
    return plain_attention(q, k, v, replace(view, ahead=None))


def needs_a_window(q, k, v, view):
    return plain_attention(q, k, v, replace(view, window=view.window or 100))


def cannot_be_called_again(q, k, v, view):
    assert torch._C._current_autograd_node() is None
    return plain_attention(q, k, v, view)


@pytest.mark.parametrize("kernel", [measures_from_the_row, needs_a_window, cannot_be_called_again])
def test_the_check_at_start_up_makes_every_call_that_mixed_layers_do(monkeypatch, kernel):
    head = random_block_head(DFLASH, torch.float32, **MIXED)
    for each, chosen in (plain_attention, plain_attention), (kernel, tiled_attention):
        monkeypatch.setattr(objectives, "attention_for", lambda *how, each=each: select.checked(each, *how))
        assert kernel_for(head) is chosen
