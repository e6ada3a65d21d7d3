import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.drafts.config import read_head_config
from eagle_train.errors import InputError
from eagle_train.run.folder import StoredRun
from eagle_train.target.spec import read_target
from tests.support import heads, tiny
from tests.support.heads import edited, head_logits, without
from tests.support.runs import cli_json, codes, refused, replies_of

IDS = "eagle_aux_hidden_state_layer_ids"
PUBLISHED = {
    "angelslim-qwen3-8b-eagle3": ("Qwen3-8B", (2, 18, 33), 1e6),
    "safeailab-llama3.1-8b-eagle3": ("Llama-3.1-8B-Instruct", (2, 16, 29), 1e4),
    "specforge-deepseek-v3-671b-eagle3": ("DeepSeek-V3", (2, 30, 58), 1e4),
    "specforge-gpt-oss-120b-eagle3": ("gpt-oss-120b", (2, 18, 34), 1e4),
    "specforge-kimi-k25-eagle3": ("Kimi-K2.5", (2, 30, 58), 1e6),
    "specforge-qwen3-30b-a3b-eagle3.1": ("Qwen3-30B-A3B", (2, 24, 45), 1e6),
    "specforge-qwen3-8b-eagle3": ("Qwen3-8B", (2, 18, 33), 1e6),
    "torchspec-kimi-k25-eagle3": ("Kimi-K2.5", (2, 30, 58), 5e4),
    "torchspec-kimi-k25-eagle3-before-yarn-fix": ("Kimi-K2.5", (2, 30, 58), 1e6),
    "torchspec-kimi-k25-eagle3-mla": ("Kimi-K2.5", (2, 30, 58), 5e4),
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def head(long_run):
    return long_run / "head"


def test_the_export_avoids_the_engines_traps(head):
    config, tensors = config_of(head), load_file(head / "model.safetensors")
    assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    assert (config[IDS], config["eagle_config"][IDS]) == ([2, 4, 5], [1, 3, 4])
    assert (config["draft_vocab_size"], config["tie_word_embeddings"], config["max_position_embeddings"]) == (
        200,
        False,
        512,
    )
    assert (
        config["rope_parameters"] == {"rope_type": "default", "rope_theta": 10000.0}
        and "rope_scaling" not in config
    )
    assert (tensors["d2t"] + torch.arange(200)).equal(tensors["t2d"].nonzero().flatten())
    layer = ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    layer += [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    names = [
        "fc",
        "fc_norm.0",
        "fc_norm.1",
        "fc_norm.2",
        "norm",
        "lm_head",
        *(f"layers.0.{name}" for name in layer),
    ]
    assert set(tensors) == {"d2t", "t2d", *(f"{name}.weight" for name in names)}


def test_a_full_vocabulary_has_no_map_and_later_layers_have_both_norm_names(run, tmp_path):
    settings = {
        "head.draft_vocab_size": "full",
        "head.layers": 2,
        "head.sliding_window": 16,
        "head.attention": "mla",
    }
    report = eagle_train.distill(from_run=run, out=tmp_path, epochs=1, settings=settings)
    config, tensors = config_of(tmp_path / "head"), load_file(tmp_path / "head/model.safetensors")
    assert "d2t" not in tensors and tensors["layers.1.hidden_norm.weight"].equal(
        tensors["layers.1.input_layernorm.weight"]
    )
    assert (config["architectures"], config["model_type"]) == (["Eagle3DeepseekV2ForCausalLM"], "kimi_k2")
    warnings = " ".join(finding["message"] for finding in report["findings"])
    assert all(
        part in warnings
        for part in ("more than one layer", "SGLang ignores the sliding", "vLLM ignores the sliding")
    )
    assert "cannot hold MLA" in refused(
        "export", tmp_path / "head", "--out", tmp_path / "s", "--layout", "speculators"
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_import(families, name):
    target, layers, theta = PUBLISHED[name]
    spec = read_head_config(families / "heads" / name, read_target(families / "targets" / target)).spec
    assert (spec.aux_layers, spec.rope.rope_theta, spec.latent) == (layers, theta, name.endswith("mla"))


def test_the_other_two_published_configs(families, tmp_path):
    with pytest.raises(InputError, match="mla_use_nope, which vLLM ignores"):
        read_head_config(
            families / "heads/torchspec-kimi-k3-eagle3-mla", read_target(families / "targets/Kimi-K3")
        )
    # Its target, Qwen3.5-35B-A3B, is not among the configs.
    qwen, dense = families / "heads/specforge-qwen3.5-35b-a3b-eagle3", families / "targets/Qwen3.5-27B"
    with pytest.raises(InputError, match="target of width 2048"):
        read_head_config(qwen, read_target(dense))
    narrow = read_target(dense, {"text_config": {"hidden_size": 2048, "num_hidden_layers": 40}})
    assert read_head_config(qwen, narrow).spec.aux_layers == (2, 20, 37)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("file", "save"), [("pytorch_model.bin", torch.save), ("model.safetensors", save_file)]
)
def test_other_trainers_files_give_the_same_logits(head, target, tmp_path, file, save, sharded, caplog):
    """Nested ids only, `midlayer`, a copy of the embedding, and the old rope spelling."""
    changes = {
        IDS: ...,
        "eagle_train": ...,
        "rope_parameters": ...,
        "rope_theta": 1e4,
        "architectures": ["LlamaForCausalLM"],
    }
    theirs = edited(head, tmp_path / "theirs", changes)
    tensors = {
        name.replace("layers.0.", "midlayer."): value.clone()
        for name, value in load_file(head / "model.safetensors").items()
    }
    tensors["embed_tokens.weight"] = load_file(target / "model.safetensors")[
        "model.embed_tokens.weight"
    ].half()
    (theirs / "model.safetensors").unlink()
    places = {name: f"{at % 2}-{file}" if sharded else file for at, name in enumerate(tensors)}
    for place in set(places.values()):
        save({name: value for name, value in tensors.items() if places[name] == place}, theirs / place)
    if sharded:
        (theirs / f"{file}.index.json").write_text(json.dumps({"weight_map": places}))
    assert head_logits(theirs, target).equal(head_logits(head, target))
    assert "only in eagle_config" in caplog.text and "embedding" not in caplog.text

    assert "Pass --target" in refused("export", theirs, "--out", tmp_path / "ours")
    cli_json("export", theirs, "--out", tmp_path / "ours", "--target", target)
    assert config_of(tmp_path / "ours")[IDS] == [2, 4, 5] and head_logits(tmp_path / "ours", target).equal(
        head_logits(head, target)
    )


def test_a_pickle_that_holds_more_than_weights_is_refused(head, target, tmp_path):
    folder = edited(head, tmp_path / "head")
    (folder / "model.safetensors").unlink()
    torch.save({"fc.weight": Path("x")}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than weights"):
        head_logits(folder, target)


def test_flat_to_speculators_and_back(head, target, tmp_path):
    cli_json("export", head, "--out", tmp_path / "s", "--layout", "speculators")
    cli_json("export", tmp_path / "s", "--out", tmp_path / "flat")
    assert config_of(tmp_path / "flat") == config_of(head)
    assert head_logits(tmp_path / "s", target).equal(head_logits(head, target))
    assert "not empty" in refused("export", head, "--out", tmp_path / "flat")
    unsaid = edited(tmp_path / "s", tmp_path / "unsaid", {"norm_before_residual": ...})
    assert read_head_config(unsaid, None).spec.norm_before_residual


@pytest.mark.skipif(
    "EAGLE_TRAIN_SPECULATORS_PYTHON" not in os.environ, reason="EAGLE_TRAIN_SPECULATORS_PYTHON is not set"
)
def test_heads_pass_both_ways_with_the_real_speculators_package(head, target, tmp_path):
    eagle_train.export(head, out=tmp_path / "ours", layout="speculators")
    save_file({"tokens": heads.TOKENS, "aux": heads.AUX}, tmp_path / "inputs.safetensors")
    script = Path(heads.__file__).with_name("in_speculators.py")
    subprocess.run([os.environ["EAGLE_TRAIN_SPECULATORS_PYTHON"], "-I", script, target, tmp_path], check=True)
    logits = load_file(tmp_path / "logits.safetensors")
    for name in ("ours", "theirs"):
        torch.testing.assert_close(
            head_logits(tmp_path / name, target), logits[name][:, :16], atol=2e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"architectures": ["DeepSeekMTPModel"]}, "an MTP draft"),
        ({"architectures": ["DFlash2DraftModel"], "draft_vocab_size": 9}, "a DFlash2 draft"),
        ({"architectures": ["DSpineDraftModel"], "dflash_config": {}}, "a DSpine draft"),
        ({"architectures": ["LiLiCorrDraftModel"], "dflash_config": {}}, "a LiLiCorr draft"),
        ({"architectures": ["DFlashQwen3XPressModel"]}, "an XPress draft"),
        ({"architectures": ["Qwen3OmniDSparkModel"]}, "a Qwen3-Omni DSpark draft"),
        ({"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text"}, "Gemma4DSparkModel"),
        ({"architectures": ["DSparkDraftModel"], "model_type": "deepseek_v4"}, "deepseek_v4"),
        ({"architectures": ["DFlashDraftModel"], "speculators_model_type": "dflash2"}, "a DFlash2 draft"),
        ({"architectures": ["GlmMoeDsaForCausalLM"], "num_nextn_predict_layers": 1}, "MTP"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EAGLE-1"),
        ({"architectures": ["LlamaForCausalLM"]}, "not an EAGLE-3, DFlash, DSpark or MTP head"),
    ],
)
def test_other_drafts_are_named(tmp_path, target, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert named in refused("plan", "--target", target, "--init", tmp_path)


@pytest.mark.parametrize(
    ("changes", "edit", "code"),
    [
        ({}, without("lm_head.weight"), "missing_tensor"),
        ({}, without("fc_norm.1.weight"), "missing_tensor"),
        ({}, without("d2t"), "vocab_map"),
        ({}, lambda tensors: tensors | {"d2t": tensors["d2t"] + torch.arange(200)}, "vocab_map"),
        ({}, lambda tensors: tensors | {"fc.weight": tensors["fc.weight"] / 0}, "bad_tensor"),
        ({}, lambda tensors: tensors | {"d2t": tensors["d2t"] * 0}, "vocab_map"),
        ({"fc_norm": False}, dict, "bad_tensor"),
        ({"intermediate_size": 96}, dict, "bad_tensor"),
        ({"vocab_size": 321}, dict, "wrong_target"),
        ({IDS: [2, 4, 9]}, dict, "aux_layers"),
        ({IDS: ..., "eagle_config": {IDS: [0, 2, 6]}}, dict, "aux_layers"),
        ({"max_position_embeddings": 128}, dict, "context_too_short"),
    ],
)
def test_verify_finds_each_planted_fault(head, target, tmp_path, changes, edit, code):
    broken = edited(head, tmp_path / "head", changes, edit)
    assert codes(
        cli_json("verify", broken, "--target", target, "--max-model-len", 512, status=1), "error"
    ) == [code]


def test_verify_passes_a_healthy_head(head, target, traffic):
    result = cli_json("verify", head, "--target", target, "--traffic", traffic)
    assert (result["ok"], result["findings"], result["runtime"]["status"]) == (True, [], "passed")


def test_verify_from_configs_alone_on_kimi(families):
    def found(name, status, *more):
        arguments = "--target", families / "targets/Kimi-K2.5", "--config-only", "--max-model-len", 262_144
        return codes(cli_json("verify", families / "heads" / name, *arguments, *more, status=status))

    assert found("torchspec-kimi-k25-eagle3", 0) == []
    assert found("torchspec-kimi-k25-eagle3-before-yarn-fix", 0) == ["rope_mismatch"]
    assert found("specforge-kimi-k25-eagle3", 1) == ["rope_mismatch", "context_too_short"]
    limit = "--draft-max-model-len", 32_768
    assert found("torchspec-kimi-k25-eagle3", 1, *limit) == ["context_too_short"]
    assert found("torchspec-kimi-k25-eagle3-before-yarn-fix", 1, *limit) == [
        "rope_mismatch",
        "context_too_short",
    ]


@pytest.mark.parametrize(
    ("architecture", "warned"), [("Qwen3ForCausalLM", False), ("Glm4MoeForCausalLM", True)]
)
def test_verify_names_a_target_for_which_vllm_has_no_eagle3(head, target, tmp_path, architecture, warned):
    other = edited(target, tmp_path / "target", {"architectures": [architecture]})
    findings = cli_json("verify", head, "--target", other, "--config-only")["findings"]
    assert [f"no EAGLE-3 for {architecture}" in finding["message"] for finding in findings] == [True] * warned


def test_verify_notices_another_checkpoint_but_not_a_quantized_one(head, target, tmp_path):
    def found(name, change):
        other = edited(target, tmp_path / name, {}, lambda tensors: tensors | {name: change(tensors[name])})
        return codes(cli_json("verify", head, "--target", other), "warning")

    assert found("model.norm.weight", lambda weight: weight * 1.1) == ["wrong_target"]
    assert found("model.layers.0.mlp.up_proj.weight", lambda weight: (weight * 64).round() / 64) == []


def test_a_quantized_targets_settings_do_not_reach_the_head(target, tmp_path):
    other = edited(target, tmp_path / "target", {"quantization_config": {"quant_method": "fp8"}})
    assert "quant" not in json.dumps(cli_json("plan", "--target", other)["head_config"] | {"eagle_train": 0})


def test_verify_notices_a_random_embedding(head, target, tmp_path):
    own = edited(
        head, tmp_path / "head", {}, lambda tensors: tensors | {"embed_tokens.weight": torch.randn(320, 64)}
    )
    assert codes(cli_json("verify", own, "--target", target)) == ["embedding"]


def test_the_export_has_the_targets_epsilon_and_the_longest_training_sample(traffic, tmp_path):
    target = tiny.save_llama(tmp_path / "target", rms_norm_eps=0.001)
    eagle_train.train(target=target, traffic=traffic, out=tmp_path / "run", max_tokens=12, epochs=0)
    config = config_of(tmp_path / "run/head")
    trained = {row.key for row in StoredRun(tmp_path / "run").index if row.split == "train"}
    replies = [row for row in replies_of(tmp_path / "run") if row["key"] in trained and row["reply"][1:]]
    assert config["eagle_train"]["trained_context"] == max(
        len(row["prompt"] + row["reply"]) for row in replies
    )
    assert config["rms_norm_eps"] == 0.001
