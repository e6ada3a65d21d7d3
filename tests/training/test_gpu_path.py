"""The step as a GPU runs it, as far as a CPU can check."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import flex_attention

from eagle_train.drafts.packing import pack
from eagle_train.ops import flex, select
from eagle_train.ops.attention import plain_attention, tiled_attention
from eagle_train.ops.compiling import for_any_size
from eagle_train.ops.loss import row_loss
from eagle_train.ops.visibility import Visibility
from eagle_train.records import Hyperparameters
from eagle_train.training.noise import add_noise
from eagle_train.training.objective import Objective
from eagle_train.training.optimizer import HeadOptimizer, Partition
from tests.support.synthetic import LATENT, output_layer, random_head, random_tokens, sample

SCRIPT = Path(__file__).parents[2] / "scripts/check_gpu.py"


def gpu_check(out, *arguments, status):
    done = subprocess.run(
        [sys.executable, SCRIPT, "--out", out, *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr[-4000:]
    return json.loads(out.read_text())


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the CPU needs g++")
def test_the_gpu_script_passes_on_a_cpu(tmp_path):
    outcome = gpu_check(tmp_path / "out.json", "--shapes", "chat", "--seconds", "1500", status=0)
    tests = [row.get("test") or row["shape"] for row in outcome["results"] if row["passed"]]
    assert outcome["passed"] and {"distill", "eval", "verify", "generate", "dflash", "dspark", "chat"} < set(
        tests
    )


def test_the_gpu_script_goes_on_after_a_failure_and_passes_nothing_that_did_not_run(tmp_path):
    outcome = gpu_check(tmp_path / "out.json", "--seconds", "0", status=1)
    assert len(outcome["results"]) == 12 and not any(row["passed"] for row in [outcome, *outcome["results"]])


def test_a_compiled_loss_is_used_only_if_it_matches(caplog):
    def right(*arguments):
        return row_loss(*arguments)

    def forgets_the_bucket(logits, p, rest, weights):
        return row_loss(logits, p, None, weights)

    def leaves_the_gradient_unweighted(logits, p, rest, weights):
        losses, _, drafts = row_loss(logits, p, rest, weights)
        return losses, row_loss(logits, p, rest, torch.ones_like(weights))[1], drafts

    def crashes(*arguments):
        raise RuntimeError("no compiler")

    where = torch.device("cpu"), torch.bfloat16, 3, 200
    assert select.checked_loss(right, *where) is right and not caplog.text
    for kernel in (forgets_the_bucket, leaves_the_gradient_unweighted, crashes):
        assert select.checked_loss(kernel, *where) is row_loss
    assert caplog.text.count("The compiled loss is off") == 3 and "no compiler" in caplog.text


def test_attention_is_checked_with_the_window_and_as_validation_runs_it():
    def forgets_the_window(q, k, v, view):
        return plain_attention(q, k, v, replace(view, window=None))

    def needs_gradients(q, k, v, view):
        assert torch.is_grad_enabled()
        return plain_attention(q, k, v, view)

    where = torch.device("cpu"), torch.float32, [(4, 16), (2, 16), (2, 16)]
    assert select.checked(forgets_the_window, *where) is forgets_the_window
    assert select.checked(forgets_the_window, *where, [select.Call(windowed=True)]) is tiled_attention
    assert select.checked(needs_gradients, *where) is tiled_attention


def test_flex_attention_is_traced_once_for_all_sizes(monkeypatch):
    counter = CompileCounter()
    traced = for_any_size(flex_attention, counter)
    monkeypatch.setattr(flex, "_kernel", lambda compiled: traced)
    for length, prompt in (300, 1), (7, 3), (700, 300), (258, 130):
        batch = pack([sample(random_tokens(length, 0), prompt)])
        view = Visibility(batch.live, batch.ends, batch.positions)
        q, k, v = torch.randn(len(view.rows), 4, 16), *torch.randn(2, len(view.ends), 2, 16)
        torch.testing.assert_close(flex.fused_attention(q, k, v, view), plain_attention(q, k, v, view))
        in_spans = flex.FusedAttention(most_elements=0)(q, k, v, view)
        torch.testing.assert_close(in_spans, plain_attention(q, k, v, view))
    assert counter.frame_count == 1


def step_without_values(kernel, changes):
    """Tensors on the meta device have no values, so whatever would make a host wait for one raises."""
    meta, method = torch.device("meta"), Hyperparameters(state_loss=1.0)
    head = random_head(dtype=torch.float32, **changes)
    objective = Objective(head, output_layer()[head.draft_ids].float(), method).to(meta)
    objective.kernel = kernel
    batch = pack([sample(random_tokens(30, 0), 9), sample(random_tokens(20, 1), 4, top=3)])
    batch = replace(batch, final=batch.final.float(), log_norm=batch.log_norm.float()).to(meta)
    add_noise(batch, 3, 0.5, 0)
    objective(batch)[0].backward()
    optimizer = HeadOptimizer(objective.trained(), objective.head.inner(), method, Partition())
    optimizer.schedule(0.1, 1)
    optimizer.step()


@pytest.mark.parametrize("changes", [{}, LATENT | {"sliding_window": 6}], ids=["llama", "mla-window"])
def test_the_step_reads_no_value_on_the_host(changes):
    def masks_as_flex_does(q, k, v, view):
        flex.block_mask(view)
        return plain_attention(q, k, v, view)

    step_without_values(masks_as_flex_does, changes)
    with pytest.raises(RuntimeError, match="meta tensors"):
        step_without_values(tiled_attention, changes)
