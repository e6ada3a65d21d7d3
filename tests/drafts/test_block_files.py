"""DFlash and DSpark drafts as files: other trainers', and ours."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.drafts.config import read_head_config
from eagle_train.errors import InputError
from tests.support import heads
from tests.support.block_folders import ANCHORS, block_outputs, config_of, saved
from tests.support.heads import edited, without
from tests.support.runs import codes, refused

WINDOW = {"sliding_window": 32, "sliding_layers": (0, 1)}
SLIDES = {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True}


@pytest.fixture(scope="module")
def ours(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("ours")
    return {
        "dflash": saved(root / "dflash", target, "dflash"),
        "dspark": saved(root / "dspark", target, "dspark"),
        "mla": saved(root / "mla", target, "dspark", attention="mla"),
        "mask": saved(root / "mask", target, "dflash", own_mask=True),
        "reduced": saved(root / "reduced", target, "dspark", draft_vocab_size=100),
    }


@pytest.mark.parametrize(
    ("name", "kind", "layers", "drafts", "sliding", "rope"),
    [
        ("deepseek-qwen3-8b-dspark", "dspark", (2, 10, 18, 26, 34), 7, (), "default"),
        ("zlab-qwen3.5-4b-dflash", "dflash", (2, 6, 10, 14, 18, 22, 26, 30), 15, (0, 1, 2, 3, 4), "default"),
        ("zlab-qwen3.6-35b-a3b-dflash", "dflash", (2, 11, 20, 29, 38), 15, (), "yarn"),
    ],
)
def test_published_configs_import(families, name, kind, layers, drafts, sliding, rope):
    spec = read_head_config(families / "drafts" / name, None).spec
    assert (spec.kind, spec.aux_layers, spec.drafts, spec.rope.rope_type) == (kind, layers, drafts, rope)
    assert spec.sliding_layers == spec.causal_layers == sliding


def test_a_published_draft_is_planned_on_its_own_layers(families):
    plan = eagle_train.plan(
        target=families / "targets/Qwen3-8B", init=families / "drafts/deepseek-qwen3-8b-dspark"
    )
    assert "[2, 10, 18, 26, 34, 36]" in plan["extraction_command"] and '"dspark"' in plan["serve_command"]
    assert set(codes(plan)) <= {"does_not_fit"}


@pytest.mark.skipif(
    "EAGLE_TRAIN_SPECULATORS_PYTHON" not in os.environ, reason="EAGLE_TRAIN_SPECULATORS_PYTHON is not set"
)
def test_drafts_pass_both_ways_with_the_real_speculators_package(ours, target, tmp_path):
    window = saved(
        tmp_path / "window", target, "dflash", draft_vocab_size=100, causal_layers=(0, 1), **WINDOW
    )
    exported = {
        "dflash": ours["dflash"],
        "dflash-window": window,
        "dspark": ours["dspark"],
        "dspark-reduced": ours["reduced"],
    }
    for name, folder in exported.items():
        eagle_train.export(folder, out=tmp_path / f"ours-{name}", layout="speculators")
    inputs = {"tokens": heads.TOKENS, "aux": heads.AUX, "anchors": torch.tensor(ANCHORS)}
    save_file(inputs, tmp_path / "inputs.safetensors")
    script = Path(heads.__file__).with_name("blocks_in_speculators.py")
    subprocess.run([os.environ["EAGLE_TRAIN_SPECULATORS_PYTHON"], "-I", script, target, tmp_path], check=True)
    expected = load_file(tmp_path / "logits.safetensors")
    assert len(expected) == 8
    for name, logits in expected.items():
        eagle_train.export(tmp_path / name, out=tmp_path / f"flat-{name}")
        for folder in name, f"flat-{name}":
            torch.testing.assert_close(block_outputs(tmp_path / folder, target), logits, atol=5e-4, rtol=1e-4)

    def errors(name):
        findings = eagle_train.verify(tmp_path / name, target=target, config_only=True)["findings"]
        return [finding["message"] for finding in findings if "causal" in finding["message"]]

    assert "the layers [0, 1] of this head causal" in errors("dflash-mixed")[0]
    assert not errors("flat-dflash-mixed") + errors("dspark-reduced")


def test_files_leave_out_what_the_engines_borrow(ours):
    def outer(name):
        return {
            key.removesuffix(".weight")
            for key in load_file(ours[name] / "model.safetensors")
            if "layers." not in key
        }

    small = {
        "markov_head.markov_w1",
        "markov_head.markov_w2",
        "confidence_head.proj",
        "confidence_head.proj.bias",
    }
    assert outer("dflash") == outer("mask") == {"fc", "hidden_norm", "norm"}
    assert outer("dspark") == outer("dflash") | small
    assert outer("reduced") == outer("dspark") | {"lm_head", "d2t", "t2d"}
    assert outer("mla") == {"context_proj", "context_norm", "final_norm"} | small


@pytest.mark.parametrize("name", ["dflash", "dspark", "mla", "mask", "reduced"])
def test_export_keeps_every_file_as_it_is(ours, tmp_path, name):
    eagle_train.export(ours[name], out=tmp_path / "copy")
    ours, copy = (
        {path.name: path.read_bytes() for path in at.iterdir()} for at in (ours[name], tmp_path / "copy")
    )
    assert copy == ours


@pytest.mark.parametrize(("name", "same"), [("dspark", False), ("mla", True)])
def test_an_output_layer_and_embedding_in_the_file_count_as_in_vllm(ours, target, tmp_path, name, same):
    whole = load_file(target / "model.safetensors")
    copies = {
        "embed_tokens.weight": whole["model.embed_tokens.weight"],
        "lm_head.weight": whole["lm_head.weight"],
    }

    def holding(folder, scale):
        more = {key: (value * scale).bfloat16() for key, value in copies.items()}
        head = edited(ours[name], tmp_path / folder, {}, lambda tensors: tensors | more)
        told = " ".join(finding["message"] for finding in eagle_train.verify(head, target=target)["findings"])
        return block_outputs(head, target).equal(block_outputs(ours[name], target)), told

    equal, told = holding("copies", 1)
    assert equal and "not the target's" not in told
    equal, told = holding("others", 2)
    assert (equal, told.count("not the target's")) == (same, 0 if same else 2)


def test_the_mask_embedding_file(ours, target, tmp_path):
    state = torch.load(ours["mask"] / "mask_embedding.pt")
    assert state["mask_token_id"] == config_of(ours["mask"])["dflash_config"]["mask_token_id"]
    head, expected = edited(ours["mask"], tmp_path / "head"), block_outputs(ours["mask"], target)
    assert not block_outputs(head, target).allclose(expected)
    torch.save(state["embedding"][None], head / "mask_embedding.pt")
    assert block_outputs(head, target).equal(expected)
    for wrong in (
        {"mask_token_id": 99},
        {"per_position": True},
        {"embedding": torch.ones(3)},
        {"embedding": Path()},
    ):
        torch.save(state | wrong, head / "mask_embedding.pt")
        assert codes(eagle_train.verify(head, target=target), "error") == ["bad_tensor"]


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("dflash", {"logit_scale": 0.5}, "logit_scale=0.5"),
        ("dflash", {"is_neox_style": False}, "is_neox_style=False"),
        ("dflash", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("dflash", {"add_swa_attention_sink_bias": True}, "add_swa_attention_sink_bias"),
        ("dflash", {"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias"),
        ("dflash", {"dflash_config": {"attention_value_scale": 0.6}}, "attention_value_scale=0.6"),
        ("dflash", {"dflash_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ("dflash", {"dflash_config": {"conv_kernel_size": 2}}, "conv_kernel_size"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type=domino"),
        ("dflash", {"dflash_config": {}}, "mask_token_id"),
        ("dflash", {"dflash_config": "none"}, "dflash_config is not an object"),
        ("dflash", {"markov_rank": 8}, "markov_rank in a DFlash"),
        ("dflash", {"architectures": ["DFlashLagunaForCausalLM"]}, "DFlashLagunaForCausalLM"),
        ("dflash", SLIDES | {"sliding_window": 16}, "sliding_window of only 16"),
        ("dflash", SLIDES | {"sliding_window": 64, "use_sliding_window": False}, "sliding_window"),
        ("dflash", {"layer_types": ["full_attention"]}, "does not list 2 layers"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("dspark", {"markov_head_type": "gated"}, "markov_head_type=gated"),
        ("dspark", {"markov_rank": 0}, "markov_rank"),
        ("dspark", {"dspark_draft_topk": 16}, "dspark_draft_topk"),
        ("dspark", {"sample_from_anchor": "false"}, "neither true nor false"),
        ("dspark", {"target_layer_ids": [2, 4, 5]}, "[3, 5, 6] by target_layer_ids"),
        ("dspark", {"target_layer_ids": [4, 3, 1]}, "out of order"),
        ("mla", {"mla_use_output_gate": True}, "mla_use_output_gate"),
        ("mla", {"q_lora_rank": None}, "without q_lora_rank"),
        ("mla", {"draft_vocab_size": 100}, "reduced vocabulary"),
    ],
)
def test_what_the_head_does_not_compute_is_refused_by_name(ours, tmp_path, name, changes, named):
    with pytest.raises(InputError) as error:
        read_head_config(edited(ours[name], tmp_path / "head", changes), None)
    assert named in error.value.cause and str(tmp_path) in error.value.cause


@pytest.mark.parametrize(
    ("name", "edit", "code"),
    [
        ("reduced", without("lm_head.weight"), "missing_tensor"),
        ("reduced", without("d2t"), "vocab_map"),
        ("dspark", without("markov_head.markov_w2.weight"), "missing_tensor"),
        ("dflash", lambda tensors: tensors | {"layers.0.mlp_conv.weight": torch.ones(2)}, "bad_tensor"),
    ],
)
def test_verify_finds_each_planted_fault(ours, target, tmp_path, name, edit, code):
    broken = edited(ours[name], tmp_path / "head", {}, edit)
    assert codes(eagle_train.verify(broken, target=target), "error") == [code]


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("dspark", {"attention": "mla"}, "MLA"),
        ("dflash", {"own_mask": True}, "a mask embedding"),
        ("dflash", {"causal_layers": (0, 1)}, "causal layers without a window"),
        ("dflash", WINDOW | {"sliding_layers": (0,), "causal_layers": (0,)}, "both causal and two-way"),
    ],
)
def test_the_speculators_layout_refuses_what_it_would_change(target, tmp_path, kind, changes, named):
    head = saved(tmp_path / "head", target, kind, **changes)
    assert f"cannot hold {named}" in refused(
        "export", head, "--out", tmp_path / "s", "--layout", "speculators"
    )
