"""Rope and MLA against transformers' own modules, built from the same config."""

import importlib
import json
from dataclasses import replace

import pytest
import torch
import transformers

from eagle_train.drafts.attention import LatentAttention
from eagle_train.errors import InputError
from eagle_train.ops.rope import Rotary, read_rope
from eagle_train.records import LatentSpec
from eagle_train.target.spec import read_target
from tests.support.synthetic import SPEC, random_head

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 64.0, "original_max_position_embeddings": 4096}
ROPES = {
    "default": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "yarn": YARN,
    "yarn-mscales": YARN | {"mscale": 0.9, "mscale_all_dim": 0.6},
    "yarn-one-mscale": YARN | {"mscale": 0.7},
    "yarn-betas": YARN | {"beta_fast": 1.0, "beta_slow": 1.0},
    "yarn-untruncated": YARN | {"truncate": False},
    "yarn-attention-factor": YARN | {"attention_factor": 1.2},
}
FAMILIES = {
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3"),
    "GLM-5.1": ("glm_moe_dsa", "GlmMoeDsa"),
    "Kimi-K2-Instruct": ("deepseek_v3", "DeepseekV3"),
    "Kimi-K2.5": ("deepseek_v3", "DeepseekV3"),
    "Kimi-K2.7-Code-NVFP4": ("deepseek_v3", "DeepseekV3"),
    "Llama-3.1-8B-Instruct": ("llama", "Llama"),
    "Qwen3-30B-A3B": ("qwen3_moe", "Qwen3Moe"),
    "Qwen3-8B": ("qwen3", "Qwen3"),
    "Qwen3.5-27B": ("qwen3_5", "Qwen3_5Text"),
    "Qwen3.6-27B": ("qwen3_5", "Qwen3_5Text"),
    "gpt-oss-120b": ("gpt_oss", "GptOss"),
}


def modelling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def spread(context):
    return torch.tensor([0, 1, 7, 4095, context // 3, context - 2, context - 1])


def assert_same_rotation(rope, width, theirs, module, context, position_ids=None):
    positions = spread(context)
    x = torch.randn(len(positions), 2, width, generator=torch.Generator().manual_seed(0))
    cos, sin = theirs(x, positions[None] if position_ids is None else position_ids)
    batched = x.transpose(0, 1)[None]
    want = module.apply_rotary_pos_emb(batched, batched, cos, sin)[0][0].transpose(0, 1)
    torch.testing.assert_close(Rotary(rope, width, latent=False)(x, positions), want)


@pytest.mark.parametrize("parameters", ROPES.values(), ids=ROPES)
def test_each_rope_type_up_to_262144(parameters):
    config = transformers.LlamaConfig(
        head_dim=128, max_position_embeddings=262_144, rope_parameters=dict(parameters)
    )
    module, rope = modelling("llama"), read_rope({"rope_parameters": parameters}, "test")
    assert_same_rotation(rope, 128, module.LlamaRotaryEmbedding(config), module, 262_144)
    assert read_rope({"rope_parameters": rope.parameters()}, "test") == rope


def family_config(families, name):
    raw = json.loads((families / "targets" / name / "config.json").read_text())
    text = {
        key: value
        for key, value in raw.get("text_config", raw).items()
        if key not in ("model_type", "quantization_config")
    }
    return getattr(transformers, f"{FAMILIES[name][1]}Config")(**text)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_rope(families, name):
    spec, (kind, prefix) = read_target(families / "targets" / name), FAMILIES[name]
    module, width = modelling(kind), spec.latent.qk_rope_head_dim if spec.latent else spec.head_dim
    theirs = getattr(module, f"{prefix}RotaryEmbedding")(family_config(families, name))
    ids = spread(spec.context).expand(3, 1, -1) if kind == "qwen3_5" else None
    assert_same_rotation(
        spec.rope, width, theirs, modelling("llama") if spec.latent else module, spec.context, ids
    )


def assert_same_latent_attention(parameters, shape, context):
    sizes = {"hidden_size": 32, "num_attention_heads": 2}
    config = transformers.DeepseekV3Config(
        **sizes,
        **vars(shape),
        num_key_value_heads=2,
        rope_parameters=dict(parameters),
        max_position_embeddings=context,
        attn_implementation="eager",
    )
    module, positions = modelling("deepseek_v3"), spread(context)
    torch.manual_seed(0)
    theirs, x = module.DeepseekV3Attention(config, 0), 3 * torch.randn(len(positions), 32)
    causal = torch.full((len(x), len(x)), -torch.inf).triu(1)
    angles = module.DeepseekV3RotaryEmbedding(config)(x, positions[None])
    want = theirs(hidden_states=x[None], position_embeddings=angles, attention_mask=causal[None, None])[0][0]

    rope = read_rope({"rope_parameters": parameters}, "test").for_latent_attention("test")
    ours = LatentAttention(replace(SPEC, **sizes, attention=shape, rope=rope), shape, 32)
    ours.load_state_dict(theirs.state_dict())
    keys, values = ours.entries(x, positions)
    weights = (torch.einsum("rnd,jnd->nrj", ours.queries(x, positions), keys) + causal).softmax(-1)
    torch.testing.assert_close(ours.o_proj(torch.einsum("nrj,jnd->rnd", weights, values).flatten(1)), want)


@pytest.mark.parametrize("rank", [24, None])
@pytest.mark.parametrize("name", ["default", "yarn", "yarn-mscales", "yarn-betas"])
def test_latent_attention(name, rank):
    assert_same_latent_attention(ROPES[name], LatentSpec(rank, 16, 8, 64, 12), 262_144)


@pytest.mark.parametrize("name", list(FAMILIES)[:5])
def test_each_familys_latent_attention(families, name):
    spec = read_target(families / "targets" / name)
    assert_same_latent_attention(family_config(families, name).rope_parameters, spec.latent, spec.context)


def test_a_bfloat16_head_is_right_at_the_last_position():
    rope = read_rope({"rope_parameters": YARN}, "test")
    exact, rounded = (
        random_head(dtype=dtype, rope=rope).stack[0].self_attn for dtype in (torch.float64, torch.bfloat16)
    )
    x = torch.randn(1, 2, 8).bfloat16()
    want = exact.rotary(x.double(), torch.tensor([262_143]))
    torch.testing.assert_close(rounded.rotary(x, torch.tensor([262_143])), want.bfloat16())
    assert (exact.rotary(x.double(), torch.tensor([262_144])) - want).abs().max() > 0.1


def test_rope_scaling_displaces_rope_parameters_and_its_theta():
    config = {"rope_parameters": ROPES["default"], "rope_scaling": {"type": "linear", "factor": 2}}
    assert read_rope(config, "test", 1e4).parameters() == {
        "rope_theta": 1e4,
        "rope_type": "linear",
        "factor": 2,
    }


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"rope_type": "longrope", "rope_theta": 1e4}, "longrope"),
        ({"type": "dynamic", "rope_theta": 1e4, "factor": 2}, "dynamic"),
        ({"rope_type": "default"}, "rope_theta"),
        ({"rope_type": "yarn", "rope_theta": 1e4, "factor": 2}, "original_max_position_embeddings"),
        (YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ({"full_attention": ROPES["default"]}, "differ by layer"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(parameters, named):
    with pytest.raises(InputError, match=named):
        read_rope({"rope_parameters": parameters}, "test")


@pytest.mark.parametrize("name", ["linear", "llama3", "yarn-untruncated", "yarn-attention-factor"])
def test_an_mla_head_refuses_what_the_engines_would_compute_otherwise(name):
    with pytest.raises(InputError, match="MLA"):
        read_rope({"rope_parameters": ROPES[name]}, "test").for_latent_attention("test")
