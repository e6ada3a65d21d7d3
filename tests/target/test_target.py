import json
import shlex
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import eagle_train
from eagle_train.drafts.config import design_head
from eagle_train.errors import InputError
from eagle_train.recipe.load import load_recipe
from eagle_train.sizing import estimate
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.target.tokenizer import Tokenizer
from tests.support.runs import cli_json, codes

RECIPES = {
    "DeepSeek-V3": "deepseek-v3",
    "GLM-5.1": "glm-5.1",
    "GLM-5.1-FP8": "glm-5.1",
    "Kimi-K2-Instruct": "kimi-k2.5",
    "Kimi-K2.5": "kimi-k2.5",
    "Kimi-K2.7-Code-NVFP4": "kimi-k2.7-code",
    "Kimi-K3": "kimi-k3",
    "Llama-3.1-8B-Instruct": "llama-3.1",
    "Qwen3-30B-A3B": "qwen3-moe",
    "Qwen3-8B": "qwen3",
    "Qwen3.5-27B": "qwen3.6-27b",
    "Qwen3.6-27B": "qwen3.6-27b",
    "Qwen3.6-27B-NVFP4": "qwen3.6-27b",
    "gpt-oss-120b": "gpt-oss",
    "gpt-oss-20b": "gpt-oss",
}
CONFIG = {
    "model_type": "qwen3",
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 8,
    "vocab_size": 200,
}
CONFIG |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 1024, "rope_theta": 1e6}
NAMES = {
    "llama": ("model.embed_tokens", "model.norm", "lm_head"),
    "kimi": ("language_model.model.embed_tokens", "language_model.model.norm", "language_model.lm_head"),
    "qwen3.5": ("model.language_model.embed_tokens", "model.language_model.norm", "lm_head"),
    "no-inner-model": ("language_model.embed_tokens", "language_model.norm", "language_model.lm_head"),
}
"""Written out, and not taken from the reader's own table, so that a mistake in that table shows."""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def folder_with(path, config, tensors=None):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors, path / "model.safetensors")
    return path


def three(names=NAMES["llama"]):
    torch.manual_seed(0)
    return {
        f"{name}.weight": torch.randn(shape)
        for name, shape in zip(names, [(200, 256), (256,), (200, 256)], strict=True)
    }


@pytest.mark.parametrize("with_recipe", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_plan_gives_each_target_its_rope_and_context(families, name, with_recipe):
    raw = json.loads((families / "targets" / name / "config.json").read_text())
    text, depth = (raw.get("text_config", raw), raw.get("text_config", raw)["num_hidden_layers"])
    result = cli_json("plan", *[RECIPES[name]] * with_recipe, "--target", families / "targets" / name)
    config = result["head_config"]
    assert result["aux_layers"] == [2, depth // 2, depth - 3]
    assert config["max_position_embeddings"] == text["max_position_embeddings"]
    assert (
        config["hidden_size"] % config["num_attention_heads"]
        == 0
        == config["num_attention_heads"] % config["num_key_value_heads"]
    )
    assert not {"quantization_config", "index_topk", "rope_scaling", "mla_use_nope"} & set(config)
    rope = {"rope_theta": text.get("rope_theta"), "rope_type": "default"} | (
        text.get("rope_scaling") or text.get("rope_parameters") or {}
    )
    rope["rope_type"] = rope.pop("type", rope["rope_type"])
    if name == "Kimi-K3":
        assert "rope_choice" in codes(result)
    else:
        assert config["rope_parameters"] == {key: value for key, value in rope.items() if "mrope" not in key}
        assert config.get("partial_rotary_factor") == rope.get("partial_rotary_factor")
    speculation = next(
        json.loads(part) for part in shlex.split(result["extraction_command"]) if "extract_hidden" in part
    )
    layers = speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
    assert layers == result["aux_layers"] + [depth] * (not name.startswith(("GLM", "Kimi-K3")))


@pytest.mark.parametrize("name", ["Kimi-K3", "Kimi-K2.5", "Qwen3.6-27B"])
def test_a_wrapper_and_its_text_only_twin_give_the_same_spec(families, tmp_path, name):
    wrapper = families / "targets" / name
    twin = folder_with(tmp_path, json.loads((wrapper / "config.json").read_text())["text_config"])
    assert read_target(wrapper) == read_target(twin)


def test_sglangs_ids_for_the_deepseek_family(families):
    def nested(layers):
        result = eagle_train.plan(target=families / "targets/Kimi-K2.5", settings={"head.aux_layers": layers})
        return result["head_config"]["eagle_config"]["eagle_aux_hidden_state_layer_ids"]

    assert (nested([2, 30, 58]), nested([58, 5, 30])) == ([1, 29, 57], [5, 30, 58])


def test_a_rope_override_reaches_the_head_and_the_commands_with_its_theta(tmp_path, caplog):
    result = eagle_train.plan(target=folder_with(tmp_path, CONFIG), hf_overrides={"rope_scaling": YARN})
    config, whole = result["head_config"], YARN | {"rope_theta": 1e6}
    assert (
        config["rope_parameters"] == whole | {"beta_fast": 32, "beta_slow": 1}
        and config["max_position_embeddings"] == 4096
    )
    command = shlex.split(result["serve_command"])
    assert (
        json.loads(command[command.index("--hf-overrides") + 1]) == {"rope_parameters": whole}
        and "no rope_theta" in caplog.text
    )


def test_overrides_under_text_config_merge_and_those_beside_it_are_refused(tmp_path):
    text = CONFIG | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 7.0, "partial_rotary_factor": 0.5}
    }
    folder = folder_with(tmp_path, {"text_config": text})
    rope = read_target(folder, {"text_config": {"rope_parameters": YARN}}).rope
    assert (rope.rope_type, rope.rope_theta, rope.partial_rotary_factor) == ("yarn", 7, 0.5)
    with pytest.raises(InputError, match="under text_config"):
        read_target(folder, {"rope_parameters": YARN})


def test_remote_tokenizer_code_needs_the_flag(tmp_path):
    folder = folder_with(tmp_path, CONFIG)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    )
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="--trust-remote-code"):
        Tokenizer(read_target(folder), trust_remote_code=False)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_only_the_shards_of_the_three_tensors_are_downloaded(tmp_path, monkeypatch, names):
    tensors, fetched = three(names), []
    places = {name: f"{at}.safetensors" for at, name in enumerate([*tensors, "model.layers.0.mlp.weight"])}
    for name, value in tensors.items():
        save_file({name: value}, tmp_path / places[name])
    (folder_with(tmp_path, CONFIG) / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places})
    )
    (tmp_path / "generation_config.json").write_text("{}")

    def download(repository, name, revision):
        fetched.append((repository, name, revision))
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    read = read_tensors(read_target("owner/model@v2"))
    torch.testing.assert_close([read.embedding, read.norm, read.lm_head], list(tensors.values()))
    assert {(repository, revision) for repository, _, revision in fetched} == {("owner/model", "v2")}
    assert [name for _, name, _ in fetched if Path(name).suffix == ".safetensors"] == [
        f"{at}.safetensors" for at in range(3)
    ]


def test_the_offset_norm_equals_transformers(tmp_path):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

    tensors, x, theirs = three(), torch.randn(3, 256), Qwen3_5RMSNorm(256)
    theirs.weight.data = tensors["model.norm.weight"]
    read = read_tensors(read_target(folder_with(tmp_path, CONFIG | {"model_type": "qwen3_5_text"}, tensors)))
    torch.testing.assert_close(read.normed(x), theirs(x))


def fp8(weight, rows, columns):
    """Element by element, with blocks that need not divide the matrix."""
    scale = torch.rand(-(-200 // rows), 256 // columns) * 10 + 0.01
    each = torch.tensor([[scale[r // rows, c // columns] for c in range(256)] for r in range(200)])
    return (weight / each).to(torch.float8_e4m3fn), scale


def nvfp4(weight):
    levels, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.view(200, 16, 16)
    scale = (groups.abs().amax(-1) / 6 / 0.01).to(torch.float8_e4m3fn)
    scaled = (groups / (scale.float()[..., None] * 0.01)).view(200, 256)
    codes = (scaled.abs()[..., None] - levels).abs().argmin(-1) + 8 * (scaled < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scale


QUANTIZED = {
    "fp8-tensor": (lambda w: fp8(w, 200, 256), "weight", "weight_scale", {}, 0.04),
    "fp8-rows": (lambda w: fp8(w, 1, 256), "weight", "weight_scale", {}, 0.04),
    "fp8-blocks": (lambda w: fp8(w, 128, 128), "weight", "weight_scale_inv", {}, 0.04),
    "nvfp4-modelopt": (nvfp4, "weight", "weight_scale", {"lm_head.weight_scale_2": torch.tensor(0.01)}, 0.11),
    "nvfp4-compressed": (
        nvfp4,
        "weight_packed",
        "weight_scale",
        {"lm_head.weight_global_scale": torch.tensor([100.0])},
        0.11,
    ),
}


@pytest.mark.parametrize(("quantize", "values", "scales", "more", "error"), QUANTIZED.values(), ids=QUANTIZED)
def test_a_quantized_output_layer_is_restored(tmp_path, quantize, values, scales, more, error):
    tensors = three()
    weight = tensors.pop("lm_head.weight")
    tensors |= dict(zip((f"lm_head.{values}", f"lm_head.{scales}"), quantize(weight), strict=True)) | more
    restored = read_tensors(read_target(folder_with(tmp_path, CONFIG, tensors))).lm_head
    assert (restored - weight).norm() < error * weight.norm()


def test_another_quantization_is_refused(tmp_path):
    tensors = three() | {
        "lm_head.weight": torch.zeros(200, 32, dtype=torch.int32),
        "lm_head.weight_scale": torch.ones(200, 2),
    }
    with pytest.raises(InputError, match="neither FP8 nor NVFP4"):
        read_tensors(read_target(folder_with(tmp_path, CONFIG, tensors)))


def test_memory_for_long_prompts_is_that_of_a_micro_batch(families):
    recipe, target = load_recipe("kimi-k2.5-mla", {}), read_target(families / "targets/Kimi-K2.5")
    agents = estimate.Workload(1000, 114_300, 20_000_000, 20_000_000, 20_000, 128_000)
    assert estimate.memory_bytes(recipe, design_head(recipe.head, target), agents, 8, on_gpu=True) < 60e9
