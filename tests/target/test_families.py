"""Each of vLLM's EAGLE-3 targets that transformers has, and some more, against transformers' own tiny model."""

import json
from importlib.resources import files

import pytest
import torch
import transformers

from eagle_train.errors import InputError
from eagle_train.ops.rope import Rotary
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import tiny

LISTED = files("eagle_train.engines").joinpath("vllm_architectures.txt").read_text().splitlines()
OTHERS = """Bamba FalconH1 Gemma2 Gemma3 Glm4 Glm4Moe GraniteMoeHybrid HyperCLOVAX Inkling Jamba JetMoe Lfm2
MiniMaxM3VL OlmoHybrid"""
NAMES = [line.split()[0] for line in LISTED] + [f"{name}ForCausalLM" for name in OTHERS.split()]
NAMES += ["Step3p7ForConditionalGeneration"]
NOT_BUILT = "Qwen3OmniMoeForConditionalGeneration", "Nemotron3_5TranscribeForConditionalGeneration"
"""The first has no forward pass, and its thinker is listed too. The second's encoder does not shrink."""
NAMES = [name for name in NAMES if "For" in name and name not in NOT_BUILT and name in dir(transformers)]
REFUSED = {
    "caps its logits": "Beam Inkling2 Inkling2Loop MuseGlimmer MuseSpark",
    "RMS norms": "Cohere2Moe CohereCompass GPTNeoX Jais2 ModernBertDecoder Olmo Phi StableLm Starcoder2",
    "no usable hidden_size": "GPTBigCode GPTJ",
    "no final norm": "Qwen4Exp Qwen4Moe",
}
NEEDS_HEAD_ROPE = "DeepseekV4 Gemma3 Gemma4 Gemma4Unified Laguna Lfm3 Mellum MiMoV2Flash Ministral3"
UNCAPPED = {"final_logit_softcapping": None}
MROPE = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS = {
    "DeepseekV2": {"num_experts_per_tok": 2},
    "Emu3": {
        "outer": {
            "vocabulary_map": {"<image>": 1, "<|extra_200|>": 2, "<|visual token 000000|>": 5},
            "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1},
        }
    },
    "FalconH1": {"lm_head_multiplier": 0.5, "mamba_d_ssm": 128},
    "Gemma2": UNCAPPED,
    "Granite": {"logits_scaling": 4.0},
    "GraniteSWA": {"layer_rope_theta": [5e5, 0, 5e5, 5e5]},
    "HunYuanDenseV1": {"head_dim": 32},
    "HunYuanMoEV1": {"head_dim": 32},
    "HunYuanVL": {"head_dim": 32, "rope_parameters": MROPE | {"mrope_section": [4, 4, 4, 4]}},
    "HyperCLOVAX": {"logits_scaling": 4.0},
    "MiMoV2Flash": {"num_key_value_heads": 1, "head_dim": 48},
    "OlmoHybrid": {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    "Qwen2_5_VL": {"rope_parameters": MROPE | {"mrope_section": [4, 6, 6]}},
    "Step3p7": {"sliding_window": 8},
    "VaultGemma": UNCAPPED,
}


def family(name):
    return name.rpartition("For")[0].removesuffix("_")


def refusal(name):
    return next((why for why, names in REFUSED.items() if family(name) in names.split()), None)


def decoder_of(model):
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") else decoder


def assert_same_logits(model, spec):
    read, seen = read_tensors(spec), []
    *_, norm = (
        module for key, module in decoder_of(model).named_children() if "norm" in key and "per_" not in key
    )
    norm.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with torch.no_grad():
        logits = model(input_ids=torch.arange(3, 11)[None], use_cache=False).logits[0]
    torch.testing.assert_close(read.logits(read.normed(seen[0][0])), logits)
    assert torch.equal(read.embedding, model.get_input_embeddings().weight)


def assert_same_frequencies(model, spec):
    decoder = decoder_of(model)
    used = getattr(decoder, "rotary_embs", decoder)  # GraniteSWA also keeps one that no layer uses.
    theirs = [value for key, value in used.named_buffers() if key.endswith("inv_freq")]
    assert not spec.rope_fault and bool(spec.rope) == bool(theirs)
    for each in theirs:
        width = spec.latent.qk_rope_head_dim if spec.latent else spec.head_dim
        torch.testing.assert_close(Rotary(spec.rope, width, latent=False).frequencies, each)


@pytest.mark.parametrize(
    "name", [*filter(lambda name: not refusal(name), NAMES), "NemotronH_Omni_Reasoning_V3"]
)
def test_logits_and_rope_equal_transformers(tmp_path, name):
    model = tiny.of_class(name, **SETTINGS.get(family(name), {}))
    spec = read_target(tiny.save_model(tmp_path, model))
    assert_same_logits(model, spec)
    if family(name) in NEEDS_HEAD_ROPE.split():
        assert spec.rope_fault
    else:
        assert_same_frequencies(model, spec)


@pytest.mark.parametrize("name", list(filter(refusal, NAMES)))
def test_the_rest_are_refused(tmp_path, name):
    getattr(transformers, name).config_class().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=refusal(name)):
        read_target(tmp_path)


def rewrite(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    "name", ["Gemma", "Glm", "Glm4Moe", "Qwen3Next", "Qwen3_5", "Lfm2", "SmolLM3", "Ernie4_5"]
)
def test_what_a_config_leaves_out_is_the_familys_default(tmp_path, name):
    tiny.save_model(tmp_path, tiny.of_class(f"{name}ForCausalLM"))
    left_out = "tie_word_embeddings", "partial_rotary_factor", "rope_parameters"
    rewrite(tmp_path, lambda old: {key: old[key] for key in old if key not in left_out} | {"rope_theta": 1e5})
    model, spec = tiny.load(tmp_path), read_target(tmp_path)
    assert_same_logits(model, spec)
    assert_same_frequencies(model, spec)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: {"llm_config": text},
        lambda text: {"thinker_config": {"text_config": text}},
        lambda text: {"model_type": "minimax_m3_vl", "text_config": text | {"model_type": None}},
        lambda text: {"text_config": text | {"model_type": "minimax_m3_text"}},
        lambda text: {"text_config": text | {"model_type": "its_own", "use_gemma_norm": True}},
    ],
)
def test_the_offset_norm_in_each_wrapper(tmp_path, wrap):
    model = tiny.of_class("MiniMaxM3VLForCausalLM")
    rewrite(tiny.save_model(tmp_path, model), wrap)
    assert_same_logits(model, read_target(tmp_path))
