"""An MTP layer's tensors and config: out of the target's checkpoint, and into a folder of their own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.drafts.config import read_head_config
from eagle_train.drafts.folder import read_head
from eagle_train.drafts.kinds import meta_head
from eagle_train.target.quantized import read_matrix, rewritten
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import mtp
from tests.support.runs import codes, refused

OWN = f"model.layers.{mtp.LAYERS}."


def shipped(target):
    return read_head("mtp", read_tensors(read_target(target)))


def change_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


@pytest.fixture
def copy(mtp_target, tmp_path):
    return lambda family="glm4_moe", name="target": shutil.copytree(mtp_target(family), tmp_path / name)


def same_bytes(a, b):
    return a.dtype == b.dtype and a.flatten().view(torch.uint8).equal(b.flatten().view(torch.uint8))


def test_no_shard_is_opened_that_has_only_the_targets_layers(copy, mtp_target):
    target = copy()
    tensors = load_file(target / "model.safetensors")
    files = {key: "absent" if ".layers." in key and OWN not in key else "there" for key in tensors}
    save_file({key: tensors[key] for key in tensors if files[key] == "there"}, target / "there.safetensors")
    (target / "model.safetensors").unlink()
    index = {"weight_map": {key: f"{name}.safetensors" for key, name in files.items()}}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    ours, whole = shipped(target).weights, shipped(mtp_target("glm4_moe")).weights
    assert ours.keys() == whole.keys() and all(ours[name].equal(whole[name]) for name in ours)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_a_quantized_layer_is_read_as_its_values_and_written_in_its_form(copy, tmp_path, family, form):
    target, plain = copy(family), copy(family, "plain")
    stored, values = mtp.quantized(load_file(plain / "model.safetensors"), form)
    mtp.change_tensors(target, lambda _: stored)
    mtp.change_tensors(plain, lambda _: {key: value.clone() for key, value in values.items()})
    head, expected = shipped(target), shipped(plain).weights
    for name, weight in head.weights.items():
        torch.testing.assert_close(weight.float(), expected[name], rtol=2**-8, atol=0)

    name = "layer.mtp_block.self_attn.o_proj.weight"
    head.with_weights({name: head.weights[name] * 0.5}).write(tmp_path / "head")
    written = load_file(tmp_path / "head/model.safetensors")
    assert written.keys() == {
        key for key in stored if ".layers." not in key.removeprefix("mtp.layers.").replace(OWN, "")
    } - {
        "model.norm.weight",
        "model.language_model.norm.weight",
    }
    (changed,) = [key for key in written if not same_bytes(written[key], stored[key])]
    assert changed.endswith("o_proj.weight") and written[changed].dtype == stored[changed].dtype
    again = read_head(tmp_path / "head", read_tensors(read_target(target))).weights[name].float()
    assert (again - expected[name] / 2).norm() < (0.02 if form == "fp8" else 0.2) * expected[name].norm() / 2


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_a_change_far_below_a_step_survives_on_average(form):
    key, generator = f"{OWN}o_proj", torch.Generator().manual_seed(0)
    stored, values = mtp.quantized({f"{key}.weight": torch.randn(512, 512, generator=generator)}, form)
    old = values[f"{key}.weight"]
    wanted = -0.01 * old
    new = read_matrix(
        stored | {f"{key}.weight": rewritten(stored, key, old + wanted, generator)}, key, 512, ""
    )
    assert ((new.float() - old) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)


def test_experts_that_are_stored_stacked_stay_so(copy, mtp_target, tmp_path):
    target, apart, stem = copy("qwen3_5_moe"), shipped(mtp_target("qwen3_5_moe")), "mtp.layers.0.mlp.experts."
    stacked = {
        stem + name: apart.weights[f"layer.mtp_block.mlp.experts.{name}"]
        for name in ("gate_up_proj", "down_proj")
    }
    mtp.change_tensors(target, lambda old: {key: old[key] for key in old if stem not in key} | stacked)
    head, name = shipped(target), "layer.mtp_block.mlp.experts.down_proj"
    assert all(weight.equal(apart.weights[name]) for name, weight in head.weights.items())
    head.with_weights({name: -head.weights[name]}).write(tmp_path / "head")
    assert load_file(tmp_path / "head/model.safetensors")[f"{stem}down_proj"].equal(
        -stacked[f"{stem}down_proj"]
    )


def test_the_indexer_is_passed_on(mtp_target, tmp_path):
    eagle_train.export("mtp", target=mtp_target("glm_moe_dsa"), out=tmp_path / "head")
    stored, written = (
        load_file(each / "model.safetensors") for each in (mtp_target("glm_moe_dsa"), tmp_path / "head")
    )
    keys = [key for key in stored if key.startswith(f"{OWN}self_attn.indexer")]
    assert keys and all(written[key].equal(stored[key]) for key in keys)


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (
            lambda x: {key: x[key] for key in x if f"{OWN}mlp.experts.5.up" not in key},
            "missing_tensor",
            "experts.5.up_proj",
        ),
        (
            lambda x: x | {f"{OWN}eh_proj.weight": torch.zeros(64, 64)},
            "bad_tensor",
            f"{OWN}eh_proj.weight is [64, 64]",
        ),
        (lambda x: x | {f"{OWN}hnorm.weight": torch.full((64,), torch.nan)}, "bad_tensor", "hnorm"),
    ],
)
def test_a_faulty_tensor_is_named(copy, change, code, words):
    mtp.change_tensors(target := copy(), change)
    (error,) = [
        each for each in eagle_train.verify("mtp", target=target)["findings"] if each["severity"] == "error"
    ]
    assert error["code"] == code and words in error["message"] and str(target) in error["message"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"num_nextn_predict_layers": 0}, "declares no MTP layer"),
        ({"num_nextn_predict_layers": 3}, "has 3 MTP layers"),
        ({"model_type": "ernie4_5_moe"}, "but not of Qwen3.5"),
        ({"n_routed_experts": "many"}, "cannot build the MTP layer"),
    ],
)
def test_a_layer_that_we_cannot_run_is_refused(copy, keys, words):
    change_config(target := copy(), **keys)
    assert words in refused("plan", "--target", target, "--set=head.kind=mtp")


def test_a_layer_of_another_target_is_refused(mtp_target, mtp_run):
    found = eagle_train.verify(mtp_run / "head", target=mtp_target("deepseek_v3"), config_only=True)
    assert codes(found, "error") == ["wrong_target"]


def test_a_heads_folder_named_mtp_still_means_that_head(run, target, tmp_path, monkeypatch):
    shutil.copytree(run / "head", tmp_path / "mtp")
    monkeypatch.chdir(tmp_path)
    assert read_head_config("mtp", read_target(target)).spec.kind == "eagle3"


@pytest.mark.parametrize(("family", "follows"), [("glm4_moe", True), ("deepseek_v3", False)])
def test_overrides_reach_the_shipped_layer_only_where_vllm_lets_them(mtp_target, family, follows):
    rope = mtp.YARN | {"factor": 16.0, "partial_rotary_factor": 0.5 if follows else 1.0}
    overrides = {"rope_parameters": rope, "max_position_embeddings": 1024}
    options = {"target": mtp_target(family), "hf_overrides": overrides}
    found = codes(eagle_train.verify("mtp", config_only=True, **options))
    assert "context_too_short" in found and ("rope_mismatch" not in found) == follows
    planned = eagle_train.plan(settings={"head.kind": "mtp"}, **options)
    assert planned["head_config"]["rope_parameters"]["factor"] == 16 and planned["context"] == 1024
    assert not {"context_too_short", "rope_mismatch"} & set(codes(planned))


@pytest.mark.parametrize(
    ("name", "layer", "billions"),
    [
        (
            "DeepSeek-V3",
            61,
            11.61,
        ),  # Its card gives the module 11.5, without the embedding and the output layer.
        ("GLM-5.1", 78, 9.94),
        ("GLM-5.1-FP8", 78, 9.94),
        ("Qwen3.5-27B", 64, 0.42),
        ("Qwen3.6-27B", 64, 0.42),
        ("Qwen3.6-27B-NVFP4", 64, 0.42),
    ],
)
def test_real_configs_are_planned_without_their_weights(families, name, layer, billions):
    target = families / "targets" / name
    planned = eagle_train.plan(target=target, nproc=8, settings={"head.kind": "mtp"})
    head = meta_head(read_head_config("mtp", read_target(target)).spec)
    assert sum(x.numel() for x in head.layer.parameters()) / 1e9 == pytest.approx(billions, abs=0.01)
    assert planned["aux_layers"] == [layer] and planned["estimates"]["memory_bytes_per_gpu"] < 70e9
    assert "auto_map" not in planned["head_config"]
    messages = " ".join(finding["message"] for finding in planned["findings"])
    assert ("vLLM cannot extract that from this target" in messages) == name.startswith("GLM")
