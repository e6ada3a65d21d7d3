"""A head is designed for the vLLM that will serve it, and what keeps that vLLM from it is said first."""

import json
import shutil
from dataclasses import replace

import pytest
import transformers

import eagle_train
from eagle_train.drafts.config import design_head
from eagle_train.engines.vllm_versions import vllm_findings
from eagle_train.recipe.model import HeadSettings
from eagle_train.recipe.vllm import Vllm
from eagle_train.target.spec import read_target
from tests.support.heads import edited
from tests.support.mock_server import Mock, serving
from tests.support.runs import SMALL, SMALL_FLAGS, cli, cli_json, codes, refused

NORMS = "fc_norm", "norm_output", "norm_before_fc"


def norms(config):
    return [name for name in NORMS if config[name]]


def of_class(target, folder, architecture, **more):
    config = shutil.copytree(target, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [architecture]} | more))
    return folder


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("0.18", NORMS[2:]),
        ("0.20", NORMS[2:]),
        ("v0.21.1", NORMS[2:]),
        ("0.22.0rc1", NORMS[:2]),
        ("0.30", NORMS[:2]),
    ],
)
def test_a_head_has_the_norms_that_the_named_version_has(target, typed, expected):
    result = cli_json("plan", "--target", target, "--set", f"server.vllm_version={typed}")
    assert norms(result["head_config"]) == list(expected) and not result["findings"]


def test_a_version_that_is_none_is_refused(target):
    assert "server.vllm_version" in refused("plan", "--target", target, "--set", "server.vllm_version=latest")


def test_the_oldest_server_that_a_run_has_met_decides(target, traffic, tmp_path):
    options = {"target": target, "traffic": traffic, "limit": 12, "out": tmp_path / "run", "settings": SMALL}
    with serving(Mock(target)) as production, serving(Mock(target, tmp_path)) as extraction:
        production.version = "0.19.1"
        eagle_train.regenerate(server=production.url, **options)
        eagle_train.capture(server=extraction.url, **options)
    for report in (
        eagle_train.distill(**options),
        eagle_train.distill(from_run=options["out"], out=tmp_path / "b"),
    ):
        config = json.loads((tmp_path / report["head"] / "config.json").read_text())
        assert (report["vllm_version"], norms(config), codes(report, "error")) == (
            "0.19.1",
            ["norm_before_fc"],
            [],
        )


@pytest.mark.parametrize(
    "wish", ["head.fc_norm=true", "head.norm_output=true", "head.aux_layers=2,5", "init"]
)
def test_a_head_that_needs_a_later_version_is_refused_before_any_request(
    target, traffic, run, tmp_path, wish
):
    flags = ("--init", run / "head") if wish == "init" else ("--set", wish)
    with serving(Mock(target)) as server:
        server.version = "0.18.0"
        arguments = (
            "--target",
            target,
            "--traffic",
            traffic,
            "--server",
            server.url,
            "--out",
            tmp_path / "out",
        )
        line = refused("distill", *arguments, *flags)
    assert (
        "vLLM 0.18.0 has no" in line
        and "0.22" in line
        and not server.prompts
        and not (tmp_path / "out").exists()
    )


def test_a_finished_run_is_judged_for_the_version_that_is_named_later(run, target, traffic, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    arguments = "distill", "--target", target, "--traffic", traffic, "--out", out, *SMALL_FLAGS
    old = cli_json(*arguments, "--set=server.vllm_version=0.19", status=1)
    assert codes(old, "error") == ["engine_support"] and "has no fc_norm" in (out / "report.html").read_text()
    assert not codes(cli_json(*arguments), "error")


def test_a_target_without_eagle3_is_named_first_and_does_not_ship(long_run, target, traffic, tmp_path):
    other = of_class(target, tmp_path / "target", "GraniteMoeHybridForCausalLM")
    result = cli("distill", "--target", other, "--traffic", traffic, "--out", tmp_path / "run", *SMALL_FLAGS)
    before = result.stderr.partition("Regenerating")[0]
    assert "no EAGLE-3 for GraniteMoeHybrid" in before and "--model-impl transformers" in before
    assert (
        result.exit_code == 1 and "Do not ship it. The checks found errors: engine_support" in result.stdout
    )
    options = {"target": other, "traffic": traffic, "max_tokens": 40, "report": tmp_path / "r.html"}
    for args, ships in ([], False), (["--model-impl", "transformers"], True):
        report = eagle_train.evaluate(long_run / "head", settings={"server.args": args}, **options)
        assert report["verdict"]["ship"] == ships


@pytest.mark.parametrize(
    ("architecture", "model_type", "vllm", "expected"),
    [
        ("GlmMoeDsaForCausalLM", "glm_moe_dsa", Vllm("0.19.0"), "error"),
        ("GlmMoeDsaForCausalLM", "glm_moe_dsa", Vllm("0.22.0"), None),
        ("KimiK25ForConditionalGeneration", "kimi_k2", Vllm("0.18.0"), None),
        ("TeleFLMForCausalLM", "teleflm", Vllm("0.35.0"), "error"),
        ("TeleFLMForCausalLM", "teleflm", Vllm(), "warning"),
        ("NemotronH_Nano_VL_V2", "nemotron_h", Vllm("0.35.0"), None),
        ("LlamaForCausalLM", "llama", Vllm("1.2"), None),
        ("NewForCausalLM", "new", Vllm("1.2"), "not_run"),
        ("LlamaForCausalLM", "llama", Vllm("0.11.0"), "not_run"),
        ("", "llama", Vllm(), "not_run"),
        ("LlamaForCausalLM", "llama", Vllm("0.29.0", ["-pp", "2"]), "error"),
        ("LlamaForCausalLM", "llama", Vllm(None, ["--tensor-parallel=4"]), "error"),
        ("LlamaForCausalLM", "llama", Vllm(None, ["--config", "prod.yaml"]), "not_run"),
        ("LlamaForCausalLM", "llama", Vllm(None, ["-tp", "2", "-pp", "$STAGES"]), None),
    ],
)
def test_what_each_release_serves(target, architecture, model_type, vllm, expected):
    spec = replace(read_target(target), architecture=architecture, model_type=model_type)
    findings = vllm_findings(design_head(HeadSettings(), spec, vllm), spec, vllm)
    assert [f.code if f.code == "not_run" else f.severity for f in findings] == [expected] * bool(expected)


def test_a_rope_base_that_transformers_4_would_miss_is_an_error_that_export_mends(run, target, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}
    head = edited(run / "head", tmp_path / "old", rope | {"rope_theta": ...})
    flags = "--target", target, "--config-only", "--set=server.vllm_version=0.23"
    assert codes(cli_json("verify", head, *flags, status=1), "error") == ["rope_mismatch"]
    assert cli_json("verify", eagle_train.export(head, out=tmp_path / "new")["head"], *flags)["ok"]


def test_a_check_that_did_not_run_does_not_read_as_passed(long_run, target, tmp_path, monkeypatch):
    result = cli(
        "distill", "--from", long_run, "--init", long_run / "head", "--epochs", 0, "--out", tmp_path / "run"
    )
    assert (
        "Not run" in result.stdout and "No check that ran found" in (tmp_path / "run/report.html").read_text()
    )
    without_a_tokenizer = "verify", long_run / "head", "--target", edited(target, tmp_path / "target")
    assert (
        not cli_json(*without_a_tokenizer)["complete"]
        and "No errors." not in cli(*without_a_tokenizer).stdout
    )

    def offline(*arguments, **keywords):
        raise OSError("no network")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", offline)
    failed = cli_json("verify", long_run / "head", "--target", target, status=1)
    assert (failed["ok"], codes(failed, "error")) == (False, ["not_run"])


def test_verify_knows_the_layouts_that_cannot_serve(run, target, tmp_path):
    glm = of_class(target, tmp_path / "glm", "GlmMoeDsaForCausalLM", model_type="glm_moe_dsa")
    result = cli_json(
        "verify", run / "head", "--target", glm, "--config-only", "--set=server.args=[-tp, '2']", status=1
    )
    assert codes(result, "error") == ["aux_layers"]


@pytest.fixture
def extracted(target, traffic, tmp_path):
    """Make a run through an extraction server, for the tiny target's three tensors with other keys in its config."""

    def extracted(**config):
        other = edited(
            target, tmp_path / "target", config, lambda x: {k: x[k] for k in x if "layers" not in k}
        )
        options = {"target": other, "traffic": traffic, "limit": 12, "out": tmp_path / "run", "max_tokens": 8}
        with serving(Mock(target, tmp_path)) as server:
            return options, eagle_train.distill(server=server.url, **options)

    return extracted


def test_states_that_an_earlier_release_took_unchecked_do_not_ship_and_are_not_reused(
    extracted, target, tmp_path
):
    options, report = extracted(model_type="glm_moe_dsa")
    assert not codes(report, "error") and "the parallel layout" in report["verdict"]["not_run"][-1]
    manifest = options["out"] / "features/manifest.json"
    manifest.write_text(manifest.read_text().replace('"whole_sums"', '"another"'))
    assert [codes(eagle_train.distill(**options), "error") for _ in range(2)] == [["aux_layers"]] * 2
    with serving(Mock(target, tmp_path)) as server:
        again = eagle_train.distill(from_run=options["out"], server=server.url, out=tmp_path / "new")
    assert len(server.prompts) > 12 and not codes(again, "error")


def test_kimi_k3s_streams_are_not_mixed(extracted):
    options, _ = extracted(attn_res_block_size=4)
    with pytest.raises(eagle_train.InputError, match="RES_STREAM = 0, not 1"):
        eagle_train.distill(settings={"server.env": {"VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": "1"}}, **options)
