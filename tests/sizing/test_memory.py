"""The memory estimate against the peak of the real loader, step and optimizer, counted on meta tensors."""

from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.kinds import meta_head
from eagle_train.drafts.packing import BatchShape
from eagle_train.ops import flex
from eagle_train.recipe.model import Recipe
from eagle_train.records import Features, GroupedSpec, Hyperparameters, LatentSpec
from eagle_train.sizing import memory
from eagle_train.target.spec import read_target
from eagle_train.training import backend, loader
from eagle_train.training.objective import Objective
from tests.support.lengths import K3_DSPARK, KIMI, QWEN_DSPARK, examples_of, sized
from tests.support.peaks import Peak, flex_kernel

META = torch.device("meta")


HEADS = {
    "qwen3-8b": sized(4096, 12_288, 32, GroupedSpec(8, 128), 151_936),
    "qwen3-8b-mla": sized(4096, 12_288, 32, LatentSpec(2048, 512, 128, 64, 128), 151_936),
    "kimi-k2.5": KIMI,
    "kimi-k2.5-mla": sized(7168, 18_432, 64, LatentSpec(1536, 512, 128, 64, 128), 163_840),
}
SCARCE = Hyperparameters(unroll=4, state_loss=14.0, noise=0.8, freeze_output=True)
AMPLE = Hyperparameters(unroll=4, noise=0.2, freeze_output=True)


def at_once(function, *arguments):
    """The loader's thread at its fastest, and where it is counted."""
    (future := Future()).set_result(function(*arguments))
    return future


@pytest.fixture
def counted(monkeypatch):
    accelerator = SimpleNamespace(
        device=META,
        prepare=lambda model: model,
        backward=torch.Tensor.backward,
        clip_grad_norm_=torch.nn.utils.clip_grad_norm_,
    )
    monkeypatch.setattr(backend, "Accelerator", lambda cpu: accelerator)
    monkeypatch.setattr(flex, "_kernel", lambda compiled: flex_kernel)
    monkeypatch.setattr(loader, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(submit=at_once)))
    return count


def count(recipe, spec, method, prompt, reply):
    """The second step has the optimizer's moments, and its second micro-batch the first one's gradients."""
    states = torch.zeros((), dtype=torch.bfloat16)
    top = torch.zeros(reply, 1)
    aux = torch.empty(1, dtype=torch.bfloat16, device=META).expand(prompt + reply - 1, spec.aux_width)
    final = states.expand(reply, spec.hidden_size)
    sample = Features(
        "", torch.zeros(prompt + reply).long(), prompt, (aux,), top.long(), top, final, top[:, 0]
    )
    source = SimpleNamespace(ahead=1, start=lambda keys: lambda: [sample])
    items = examples_of([(conversation, prompt, reply - 1) for conversation in range(2)])
    head = meta_head(spec)
    head.embedding, head.draft_ids = head.embedding.bfloat16(), torch.arange(spec.draft_vocab_size)
    objective = Objective(head, torch.empty_like(head.lm_head.weight), method)
    objective.kernel = flex.fused_attention
    trainer = backend.Backend(objective, recipe.compute.model_copy(update={"precision": "bfloat16"}))
    with Peak() as peak:
        peak.add([*objective.parameters(), *objective.buffers(), *trainer._masters.values()])
        batches = loader.load_batches(source, [items[:1], items, items[:1]], 0, trainer, 1)
        for _ in range(2):
            trainer.step(batches)
    return peak.most


def assert_close_above(counted, spec, method, prompt, reply):
    peak = counted(Recipe(), spec, method, prompt, reply)
    rows = BatchShape(live=reply, total=prompt + reply, alone=True)
    assert peak <= memory.peak_bytes(Recipe(), spec, method, rows, ranks=1, on_gpu=True) <= 1.2 * peak


@pytest.mark.parametrize(
    ("method", "prompt", "reply"),
    [(SCARCE, 256, 8192), (AMPLE, 256, 8192), (SCARCE, 130_560, 512)],
    ids=["reply", "reply-without-state-loss", "context"],
)
@pytest.mark.parametrize("name", HEADS)
def test_the_estimate_is_at_most_a_fifth_above_the_peak(counted, name, prompt, reply, method):
    assert_close_above(counted, HEADS[name], method, prompt, reply)


@pytest.mark.parametrize(
    ("name", "changes", "method", "prompt", "reply"),
    [
        ("kimi-k2.5", {}, AMPLE, 7680, 512),
        ("kimi-k2.5", {}, AMPLE, 7700, 512),
        ("kimi-k2.5", {}, AMPLE, 44, 77),
        ("kimi-k2.5-mla", {}, SCARCE, 122_880, 8192),
        ("kimi-k2.5-mla", {}, AMPLE, 258_048, 4096),
        ("qwen3-8b", {}, Hyperparameters(unroll=7, optimizer="adamw"), 2000, 4096),
        ("qwen3-8b", {"draft_vocab_size": 151_936}, Hyperparameters(), 2000, 2048),
        ("qwen3-8b", {"num_hidden_layers": 2}, AMPLE, 30_000, 2048),
    ],
    ids=["whole", "chunked", "short", "both-long", "two-spans", "continued", "full-vocabulary", "two-layers"],
)
def test_so_it_is_on_other_paths(counted, name, changes, method, prompt, reply):
    assert_close_above(counted, replace(HEADS[name], **changes), method, prompt, reply)


@pytest.mark.parametrize(
    ("spec", "prompt", "reply"),
    [(QWEN_DSPARK, 44, 77), (K3_DSPARK, 100_000, 1500)],
    ids=["qwen3-8b-short", "kimi-k3-long"],
)
def test_so_it_is_for_a_block_draft(counted, spec, prompt, reply):
    assert_close_above(counted, spec, SCARCE, prompt, reply)


@pytest.mark.parametrize(("prompt", "reply"), [(44, 77), (256, 8192), (100_000, 1500)])
@pytest.mark.parametrize("name", ["Qwen3.6-27B", "DeepSeek-V3"])
def test_so_it_is_for_an_mtp_layer(counted, families, name, prompt, reply):
    spec = read_head_config("mtp", read_target(families / "targets" / name)).spec
    assert_close_above(counted, spec, Hyperparameters(freeze_output=True), prompt, reply)
