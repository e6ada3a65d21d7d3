from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.packing import pack
from eagle_train.ops import flex, select
from eagle_train.ops.attention import plain_attention, tiled_attention
from eagle_train.ops.linear import linear
from eagle_train.ops.loss import Targets, fused_loss, plain_loss
from eagle_train.ops.visibility import Visibility
from tests.support.synthetic import random_tokens, sample

SHAPES = [(4, 24), (2, 24), (2, 16)]


@pytest.fixture(scope="module")
def view():
    trunk = random_tokens(300, 0)
    batch = pack(
        [sample(trunk + random_tokens(90, seed), 310) for seed in (1, 2)] + [sample(random_tokens(150, 3), 9)]
    )
    return Visibility(batch.live, batch.ends, batch.positions)


def inputs(view, dtype):
    torch.manual_seed(0)
    rows = len(view.rows), len(view.ends), len(view.ends)
    return [torch.randn(count, *shape, dtype=dtype) * 0.5 for count, shape in zip(rows, SHAPES, strict=True)]


@pytest.mark.parametrize("window", [None, 40])
def test_tiled_attention_and_its_gradients_equal_the_plain(view, window):
    view, tensors = replace(view, window=window), [x.requires_grad_() for x in inputs(view, torch.float64)]
    results = []
    for kernel in (tiled_attention, plain_attention):
        out, lse = kernel(*tensors, view)
        results.append([out, lse, *torch.autograd.grad(out.sin().sum() + lse.cos().sum(), tensors)])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 40])
def test_flex_attentions_forward_pass_equals_the_plain(view, window):
    view, tensors = replace(view, window=window), inputs(view, torch.float32)
    torch.testing.assert_close(flex.fused_attention(*tensors, view), plain_attention(*tensors, view))


@pytest.mark.parametrize("window", [None, 40])
def test_flex_blocks_cover_what_is_visible_and_full_ones_hide_nothing(view, window):
    """Only the compiled kernel reads the block lists, so they are checked here by themselves."""
    view = replace(view, window=window)
    mask, dense = flex.block_mask(view), view.dense()
    covered, full = torch.zeros_like(dense), torch.zeros_like(dense)
    for grid, counts, indices in (
        (covered, mask.kv_num_blocks, mask.kv_indices),
        (full, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        for row, count in enumerate(counts[0, 0]):
            for column in indices[0, 0, row, :count]:
                grid[row * 128 : row * 128 + 128, column * 128 : column * 128 + 128] = True
    assert (covered | full)[dense].all() and not (covered & full).any() and not (covered | full).all()
    assert dense[full].all() and bool(full.any()) == (window is None)


def test_a_fused_kernel_is_used_only_if_it_matches(caplog):
    def right(q, k, v, view):
        return tiled_attention(q, k, v, view)

    def ignores_branches(q, k, v, view):
        return plain_attention(q, k, v, replace(view, ends=torch.full_like(view.ends, 400)))

    def drops_a_gradient(q, k, v, view):
        out, lse = plain_attention(q, k, v, view)
        return out, lse.detach()

    def crashes(q, k, v, view):
        raise RuntimeError("no compiler")

    cpu = torch.device("cpu")
    assert select.checked(right, cpu, torch.bfloat16, SHAPES) is right and not caplog.text
    for kernel in (ignores_branches, drops_a_gradient, crashes):
        assert select.checked(kernel, cpu, torch.bfloat16, SHAPES) is tiled_attention
    assert caplog.text.count("Fused attention is off") == 3 and "no compiler" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_fused_kernel_passes_its_check_on_a_gpu():
    assert select.attention_for(torch.device("cuda"), torch.bfloat16, SHAPES) is flex.fused_attention


@pytest.mark.parametrize("bucket", [False, True])
def test_the_fused_loss_equals_the_plain(bucket):
    torch.manual_seed(0)
    states, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 150, 8), (20_000, 8))
    )
    p = torch.rand(150, 20_000, dtype=torch.float64)
    p, weights = p * (p > 0.5) / 10_000, torch.rand(2, 150, dtype=torch.float64)

    def teacher(rows):
        return Targets(p[rows], 1 - p[rows].sum(-1) if bucket else None)

    got, drafts = fused_loss(states, weight, teacher, weights)
    want = plain_loss(states, weight, teacher, weights)
    torch.testing.assert_close(*([x, *torch.autograd.grad(3 * x, (states, weight))] for x in (got, want)))
    assert drafts.equal((states @ weight.T).argmax(-1))


def test_the_gradient_is_exact_when_bfloat16_logits_nearly_equal_the_teachers():
    torch.manual_seed(0)
    states, weight = torch.randn(1, 64, 32).bfloat16().requires_grad_(), torch.eye(32).bfloat16()
    p = (states.detach()[0].double() + 0.002 * torch.randn(64, 32)).softmax(-1)
    (got,) = torch.autograd.grad(
        fused_loss(states, weight, lambda rows: Targets(p[rows].float()), torch.ones(1, 64))[0], states
    )
    want = states.detach().double().softmax(-1) - p
    assert (got - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("shape", [(130, 300), (2, 70, 300)])
def test_linear_equals_torchs_with_gradients(shape):
    """With enough rows to take our product on any x86 processor."""
    torch.manual_seed(0)
    tensors = [torch.randn(size, requires_grad=True) for size in (shape, (400, 300), (400,))]
    results = [function(*tensors) for function in (linear, torch.nn.functional.linear)]
    assert "_Product" in linear(*tensors[:2]).grad_fn.name() or not torch.backends.mkl.is_available()
    upstream = torch.randn_like(results[0])
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, tensors, upstream)] for y in results), rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 40, 300])
def test_flex_attention_in_spans_equals_the_plain(view, window):
    view, tensors = replace(view, window=window), inputs(view, torch.float32)
    in_spans = flex.FusedAttention(most_elements=256 * 2 * 32)
    torch.testing.assert_close(in_spans(*tensors, view), plain_attention(*tensors, view))


def test_flex_lists_only_the_blocks_that_a_window_reaches():
    rows = torch.arange(4096)
    mask = flex.block_mask(Visibility(rows, torch.full_like(rows, 4096), rows, 512))
    assert (mask.kv_num_blocks.max(), mask.full_kv_num_blocks.max()) == (2, 3)
