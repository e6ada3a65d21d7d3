"""What the engines make of DFlash and DSpark drafts. vLLM's own readers are the oracle."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import eagle_train
from eagle_train.drafts.block.flat import CONFIDENCE
from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.folder import OUTPUT
from eagle_train.drafts.kinds import kind_of, meta_head
from eagle_train.engines.command_lines import sglang_command
from eagle_train.recipe.load import load_recipe
from eagle_train.target.repository import Repository
from eagle_train.target.spec import read_target
from tests.support import vllm
from tests.support.block_folders import config_of, designed, saved
from tests.support.heads import edited

PUBLISHED = "deepseek-qwen3-8b-dspark", "zlab-qwen3.5-4b-dflash", "zlab-qwen3.6-35b-a3b-dflash"
MIXED = {"sliding_window": 32, "sliding_layers": (0,), "causal_layers": (0,)}
TWO_WAY_WINDOW = {"sliding_window": 32, "sliding_layers": (0, 1)}
OURS = {
    "dflash": {},
    "dflash mixed": MIXED,
    "dflash two-way window": TWO_WAY_WINDOW,
    "dflash causal": {"causal_layers": (0, 1)},
    "dflash speculators": {"layout": "speculators"},
    "dflash speculators causal window": {"layout": "speculators", "causal_layers": (0, 1), **TWO_WAY_WINDOW},
    "dspark": {},
    "dspark bonus": {"sample_from_anchor": False},
    "dspark mla": {"attention": "mla"},
    "dspark speculators mixed": {"layout": "speculators", **MIXED},
    "dspark speculators two-way window": {"layout": "speculators", **TWO_WAY_WINDOW},
}
IDS = {"mask_token_id": 5, "target_layer_ids": [0, 3, 7]}
BARE = dict.fromkeys(
    ("eagle_aux_hidden_state_layer_ids", "layer_types", "rope_parameters", "rope_theta"), ...
)
EDITED = {
    "dflash bare": (
        "dflash",
        BARE | dict.fromkeys(("head_dim", "num_key_value_heads", "max_position_embeddings"), ...),
    ),
    "dflash use_swa": ("dflash", BARE | {"dflash_config": IDS | {"use_swa": True, "swa_window_size": 40}}),
    "dflash late window": (
        "dflash",
        BARE | {"use_sliding_window": True, "sliding_window": ..., "max_window_layers": 1},
    ),
    "dflash is_causal wins": (
        "dflash mixed",
        {"is_causal": False, "dflash_config": {"mask_token_id": 5, "causal": True}},
    ),
    "dspark bare": ("dspark", BARE | IDS | dict.fromkeys(("dflash_config", "sample_from_anchor"), ...)),
    "dspark mla bare": ("dspark mla", BARE | dict.fromkeys(("block_size", "max_position_embeddings"), ...)),
    "dspark speculators bare": (
        "dspark speculators mixed",
        dict.fromkeys(("sample_from_anchor", "sliding_window_non_causal"), ...),
    ),
    "dflash speculators bare": ("dflash speculators causal window", {"sliding_window_non_causal": ...}),
}


@pytest.fixture(scope="module")
def folders(target, families, tmp_path_factory):
    root = tmp_path_factory.mktemp("blocks")
    made = {name: saved(root / name, target, name[:6], **changes) for name, changes in OURS.items()}
    made |= {name: edited(made[base], root / name, changes) for name, (base, changes) in EDITED.items()}
    made["dflash from the anchor"] = saved(root / "anchor", target, "dflash", sample_from_anchor=True)
    made["k3"] = root / "k3"
    made["k3"].mkdir()
    plan = eagle_train.plan("kimi-k3-dspark", target=families / "targets/Kimi-K3")
    (root / "k3/config.json").write_text(json.dumps(plan["head_config"]))
    return made | {name: families / "drafts" / name for name in PUBLISHED}


@pytest.fixture(scope="module")
def in_vllm(folders, tmp_path_factory):
    if not vllm.PYTHON:
        pytest.skip("EAGLE_TRAIN_VLLM_PYTHON is not set")
    specs = {name: read_head_config(folder, None).spec for name, folder in folders.items()}
    weights = kind_of(k3 := specs["k3"]).write_weights(k3, meta_head(k3).state_dict(), "flat")
    cases = {
        "folders": {name: [str(folders[name]), spec.kind] for name, spec in specs.items()},
        "k3": [str(folders["k3"]), {name: list(x.shape) for name, x in weights.items() if name != OUTPUT}],
    }
    files = [tmp_path_factory.mktemp("in_vllm") / name for name in ("cases.json", "results.json")]
    files[0].write_text(json.dumps(cases))
    script, environment = Path(vllm.__file__).with_name("blocks_in_vllm.py"), vllm.SETTINGS["server.env"]
    done = subprocess.run(
        [vllm.PYTHON, "-P", script, *files], env=os.environ | environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    return json.loads(files[1].read_text())


@pytest.mark.parametrize("name", [*OURS, *EDITED, *PUBLISHED, "k3"])
def test_vllm_reads_the_same_draft_from_the_config(folders, in_vllm, name):
    spec = read_head_config(folders[name], None).spec
    assert in_vllm[name] == {
        "aux_layers": list(spec.aux_layers),
        "aux_width": spec.aux_width,
        "mask_token_id": spec.mask_token_id,
        "windows": [spec.window_of(at) for at in range(spec.num_hidden_layers)],
        "causal_layers": list(spec.causal_layers),
        "sample_from_anchor": spec.sample_from_anchor,
        "rope_theta": spec.rope.rope_theta,
        "context": spec.max_position_embeddings,
        "keys": None if spec.latent else [spec.attention.num_key_value_heads, spec.attention.head_dim],
    }


@pytest.mark.parametrize("name", OURS)
def test_a_written_config_reads_back(folders, target, name):
    changes = {key: value for key, value in OURS[name].items() if key != "layout"}
    assert read_head_config(folders[name], read_target(target)).spec == designed(target, name[:6], **changes)


def test_the_kimi_k3_recipe_fills_every_parameter_of_vllms_class(folders, in_vllm):
    config = config_of(folders["k3"])
    assert (config["architectures"], config["draft_vocab_size"]) == (["K3DSparkModel"], 163_840)
    assert in_vllm["unloaded"] == []


def found(head, target, **settings):
    findings = eagle_train.verify(head, target=target, config_only=True, settings=settings)["findings"]
    return [f"{finding['severity']}: {finding['message']}" for finding in findings]


@pytest.mark.parametrize(
    ("name", "first", "lacked"),
    [
        ("dflash", 20, "DFlash"),
        ("dflash causal", 23, "causal layers"),
        ("dflash two-way window", 25, "sliding window"),
        ("dflash mixed", 26, "mix of sliding and full"),
        ("dflash from the anchor", 35, "sample_from_anchor"),
        ("dspark", 25, "DSpark"),
        ("dspark mla", 27, "DSpark with MLA"),
    ],
)
def test_an_earlier_vllm_is_told_what_it_lacks(folders, target, name, first, lacked):
    before, since = (
        [
            line
            for line in found(folders[name], target, **{"server.vllm_version": f"0.{release}"})
            if "SGLang" not in line
        ]
        for release in (first - 1, first)
    )
    assert (
        len(before) == 1 and before[0].startswith(f"error: vLLM 0.{first - 1} has no {lacked}") and not since
    )


@pytest.mark.parametrize(
    ("name", "settings", "told"),
    [
        ("dflash", {"eval.k": 7}, None),
        ("dflash", {"eval.k": 8}, "warning: k is 8, and the head is trained for at most 7"),
        ("dflash", {"server.env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}, None),
        ("dflash mixed", {"server.env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}, "V1 model runner"),
        ("dspark", {"server.env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}, "V1 model runner"),
        ("dspark", {"server.env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}, "server.vllm_version": "0.34"}, None),
        ("dspark", {"server.args": "-tp 3"}, "over 3 tensor-parallel ranks"),
        ("dspark mla", {}, "SGLang has no K3DSparkModel"),
        ("dflash use_swa", {}, "SGLang ignores use_swa"),
        ("dflash speculators", {}, "SGLang cannot load a DFlash in the speculators layout"),
        ("dspark speculators two-way window", {}, None),
    ],
)
def test_findings_on_serving(folders, target, name, settings, told):
    assert [told in line for line in found(folders[name], target, **settings)] == [True] * bool(told)


def test_early_releases_misread_a_dflash_without_our_key(folders, target, tmp_path):
    theirs = edited(folders["dflash"], tmp_path / "theirs", {"eagle_aux_hidden_state_layer_ids": ...})
    (line,) = found(theirs, target, **{"server.vllm_version": "0.21"})
    assert "the layers [1, 3, 4]" in line and not found(theirs, target, **{"server.vllm_version": "0.22"})


def test_a_dspark_whose_keys_vllm_would_miss_is_read_as_trained_and_mended_by_export(
    folders, target, tmp_path
):
    ours, keys = config_of(folders["dspark bonus"]), ("markov_rank", "sample_from_anchor", *CONFIDENCE)
    nested = ours["dflash_config"] | {key: ours[key] for key in keys} | {"projector_type": "dspark"}
    changes = dict.fromkeys((*keys, "dspark_bonus_anchor"), ...) | {"architectures": ["DSparkDraftModel"]}
    theirs = edited(folders["dspark bonus"], tmp_path / "theirs", changes | {"dflash_config": nested})
    rank, slot = found(theirs, target)
    assert "markov_rank" in rank and "wrong slot" in slot
    eagle_train.export(theirs, out=tmp_path / "ours")
    assert config_of(tmp_path / "ours") == ours
    assert not found(tmp_path / "ours", target) + found(
        tmp_path / "ours", target, **{"server.vllm_version": "0.25"}
    )


def test_vllm_0_28_turns_a_dflash_like_an_mla_target(families):
    def errors(version):
        settings = {"head.kind": "dflash", "server.vllm_version": version}
        plan = eagle_train.plan(target=families / "targets/Kimi-K2.5", settings=settings)
        return [finding["code"] for finding in plan["findings"] if "interleaved" in finding["message"]]

    assert [errors(f"0.{release}") for release in (27, 28, 29)] == [[], ["rope_mismatch"], []]


@pytest.mark.parametrize(
    ("kind", "told"), [("dflash", "whole output layer"), ("dspark", "cannot load a reduced")]
)
def test_plan_warns_of_a_reduced_vocabulary_and_of_a_target_without_aux_states(target, tmp_path, kind, told):
    def messages(target, size):
        plan = eagle_train.plan(target=target, settings={"head.kind": kind, "head.draft_vocab_size": size})
        assert json.loads(shlex.split(plan["serve_command"])[-1])["method"] == kind
        return [finding["message"] for finding in plan["findings"]]

    assert [told in message for message in messages(target, 100)] == [True] and not messages(target, "full")
    (message,) = messages(
        edited(target, tmp_path / "other", {"architectures": ["Glm4MoeForCausalLM"]}), "full"
    )
    assert f"has no {kind} for glm4moe" in message.lower()


@pytest.mark.parametrize(
    ("kind", "own"), [("dflash", {}), ("dspark", {"--speculative-dspark-block-size": "3"})]
)
def test_the_sglang_line_has_no_flag_of_eagle3(target, kind, own):
    """SGLang refuses steps beside either kind, and takes windows from the config."""
    spec = designed(target, kind, **MIXED)
    words = shlex.split(sglang_command(load_recipe(None, {}), read_target(target), Repository("head"), spec))
    assert dict(zip(words[5::2], words[6::2], strict=True)) == own | {
        "--speculative-algorithm": kind.upper(),
        "--speculative-draft-model-path": "head",
        "--speculative-num-draft-tokens": "4",
    }
