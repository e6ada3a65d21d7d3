"""Partial rotary widths, targets without rope, and targets whose rope no head can have."""

import json
import re
import shlex

import pytest

import eagle_train
from eagle_train.errors import InputError
from eagle_train.target.spec import read_target
from tests.support import tiny
from tests.support.runs import cli_json, codes, refused
from tests.target.test_target import CONFIG, YARN, folder_with

PLAIN = {"rope_type": "default", "rope_theta": 1e6}
BY_LAYER = {"full_attention": PLAIN, "sliding_attention": PLAIN | {"rope_theta": 1e4}}
WRAPPERS = pytest.mark.parametrize(
    "wrap", [dict, lambda text: {"text_config": text}], ids=["flat", "wrapped"]
)


@WRAPPERS
@pytest.mark.parametrize(
    "keys",
    [
        {"rotary_dim": 32},
        {"rotary_dim": 16, "head_dim": 64},
        {"rotary_dim": 32, "partial_rotary_factor": None, "rope_parameters": PLAIN},
        {"rotary_dim": 64, "rope_parameters": PLAIN | {"partial_rotary_factor": 0.25}},
        {"rotary_dim": 32, "rope_scaling": YARN},
        {"rope_parameters": PLAIN | {"rope_dim": 32}},
        {"rope_head_dim": 32},
        {"rotary_pct": 0.25},
        {"rope_pct": 0.25},
        {"rotary_emb_fraction": 0.25},
        {"partial_rotary_factors": [0.25] * 8},
    ],
    ids=str,
)
def test_each_spelling_of_a_quarter(tmp_path, wrap, keys):
    config = eagle_train.plan(target=folder_with(tmp_path, wrap(CONFIG | keys)))["head_config"]
    assert config["rope_parameters"]["partial_rotary_factor"] == config["partial_rotary_factor"] == 0.25


def test_mla_turns_all_of_its_rotary_dimensions(tmp_path):
    latent = {"kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    assert read_target(folder_with(tmp_path, CONFIG | latent | {"rotary_dim": 8})).rope.parameters() == PLAIN


@WRAPPERS
@pytest.mark.parametrize("theta", [1e4, None])
@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "nemotron_h", "rms_norm_eps": None, "layer_norm_epsilon": 1e-6},
        {"model_type": "step1"},
        {"model_type": "granitemoehybrid", "position_embedding_type": "nope"},
        {"model_type": "smollm3", "no_rope_layers": [0] * 8},
    ],
    ids=lambda keys: keys["model_type"],
)
def test_a_target_without_rope(tmp_path, wrap, theta, keys):
    result = eagle_train.plan(target=folder_with(tmp_path, wrap(CONFIG | keys | {"rope_theta": theta})))
    assert "rope_choice" in codes(result) and result["head_config"]["rope_theta"] == 1e7


@pytest.mark.parametrize(
    "layers",
    [
        {"hybrid_override_pattern": "M-M*EM"},
        {"layers_block_type": ["mamba", "mlp", "linear_attention", "attention", "moe", "mamba"]},
    ],
)
def test_nemotrons_layers(tmp_path, layers):
    config = CONFIG | layers | {"model_type": "nemotron_h", "num_hidden_layers": None}
    spec = read_target(folder_with(tmp_path, config))
    assert (spec.num_hidden_layers, spec.layer_kinds) == (6, {"linear": 3, "full": 1})


@WRAPPERS
@pytest.mark.parametrize(
    ("keys", "context"),
    [
        ({"rope_parameters": BY_LAYER}, 1024),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, 1024),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1.0], "short_factor": [1.0]}}, 1024),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 2048),
        ({"rope_theta": [1e4, 1e6] * 4}, 1024),
        ({"rope_theta": None}, 1024),
        ({"partial_rotary_factors": [0.5, 1.0] * 4}, 1024),
        ({"rotary_pct": 25}, 1024),
    ],
    ids=str,
)
def test_the_refusals_own_advice_works(tmp_path, wrap, keys, context):
    command = "plan", "--target", folder_with(tmp_path, wrap(CONFIG | keys))
    line = refused(*command)
    assert str(tmp_path) in line
    result = cli_json(*command, *shlex.split(re.search("--set '.*'", line)[0]))
    assert result["head_config"]["rope_parameters"] == PLAIN and "rope_choice" in codes(result)
    assert result["head_config"]["max_position_embeddings"] == context


def test_an_override_by_layer_is_kept_as_it_is(tmp_path):
    folder, same = (
        folder_with(tmp_path, CONFIG | {"rope_parameters": BY_LAYER}),
        dict.fromkeys(BY_LAYER, PLAIN),
    )
    spec = read_target(folder, {"rope_parameters": same})
    assert spec.overrides == {"rope_parameters": same} and spec.rope.parameters() == PLAIN


def test_an_override_reaches_an_llm_config(tmp_path):
    folder = folder_with(tmp_path, {"llm_config": CONFIG})
    with pytest.raises(InputError, match="under llm_config"):
        read_target(folder, {"rope_parameters": YARN})
    assert read_target(folder, {"llm_config": {"rope_parameters": YARN}}).context == 4096


def test_gemma3s_linear_rope_does_not_stretch_its_context(tmp_path):
    keys = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert read_target(folder_with(tmp_path, CONFIG | keys)).context == 1024


def distill(folder, name, settings, **more):
    target = folder / "target"
    if not target.exists():
        tiny.save_model(target, tiny.of_class(name, max_position_embeddings=512), stop_ids=[2])
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(6))
    settings = settings | {"train.epochs": 1, "train.batch_tokens": 32}
    more.setdefault("out", folder / "run")
    return eagle_train.distill(target=target, traffic=traffic, max_tokens=6, settings=settings, **more)


@pytest.mark.parametrize("name", ["NemotronHForCausalLM", "Lfm2ForCausalLM", "DeepseekV4ForCausalLM"])
def test_distill_runs(tmp_path, name):
    assert distill(tmp_path, name, {"head.rope": PLAIN})["runtime"]["status"] == "passed"


def test_a_head_with_its_own_rope_is_verified_and_continued(tmp_path):
    assert distill(tmp_path, "Gemma3ForCausalLM", {"head.rope": PLAIN})["runtime"]["status"] == "passed"
    head = tmp_path / "run/head"
    assert "rope_choice" in codes(eagle_train.verify(head, target=tmp_path / "target"))
    distill(tmp_path, "", {"head.rope": "target"}, init=head, out=tmp_path / "next")
    assert json.loads((tmp_path / "next/head/config.json").read_text())["rope_parameters"] == PLAIN

    config = json.loads((head / "config.json").read_text())
    (head / "config.json").write_text(json.dumps(config | {"rope_parameters": BY_LAYER}))
    assert refused("export", head, "--out", tmp_path / "again").endswith("Train a new head.")
