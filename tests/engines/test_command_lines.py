"""The commands that we print, with vLLM's own parser and cache planner as the oracle."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import eagle_train
from eagle_train.drafts.config import design_head
from eagle_train.drafts.kinds import meta_head
from eagle_train.engines.command_checks import check_extraction, command_findings
from eagle_train.engines.command_lines import (
    extraction_command,
    serve_command,
    sglang_command,
)
from eagle_train.engines.plugin import CONNECTOR_FOLDER
from eagle_train.errors import InputError
from eagle_train.recipe.load import built_in, load_recipe
from eagle_train.recipe.vllm import Vllm
from eagle_train.target.repository import Repository
from eagle_train.target.spec import read_target
from eagle_train.teacher.served.states import take
from tests.support import vllm

GIB = 2**30
GPUS = {"H100": 79, "H200": 139, "B300": 268}
ACTIVATIONS = 8
TARGETS = {
    "deepseek-v3": ("DeepSeek-V3", 80),
    "glm-5.1": ("GLM-5.1-FP8", 94),
    "gpt-oss": ("gpt-oss-120b", 61),
    "kimi-k2.5": ("Kimi-K2.5", 72),
    "kimi-k2.5-mla": ("Kimi-K2.5", 72),
    "kimi-k2.7-code": ("Kimi-K2.7-Code-NVFP4", 72),
    "kimi-k3": ("Kimi-K3", 192),
    "kimi-k3-dspark": ("Kimi-K3", 192),
    "kimi-linear": ("Kimi-Linear", 23),
    "llama-3.1": ("Llama-3.1-8B-Instruct", 15),
    "qwen3": ("Qwen3-8B", 16),
    "qwen3-moe": ("Qwen3-30B-A3B", 57),
    "qwen3.6-27b": ("Qwen3.6-27B", 51),
}
"""Each recipe's config, and the GiB of its weights on each GPU, from the parameters' counts and types."""
KIMI_LINEAR = {
    "model_type": "kimi_linear",
    "hidden_size": 2304,
    "num_hidden_layers": 27,
    "num_attention_heads": 32,
    "vocab_size": 163840,
    "rms_norm_eps": 1e-5,
    "model_max_length": 2**20,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_attn_config": {
        "kda_layers": [at for at in range(1, 27) if at % 4],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
OWN_FLAGS = {
    "whole": [
        "--speculative-config",
        MTP,
        "--kv-transfer-config",
        '{"kv_connector": "C", "kv_role": "kv_both"}',
    ],
    "joined": [
        f"--speculative_config={MTP}",
        "--kv-transfer-config.kv_connector=C",
        "--kv_transfer_config.kv_role",
        "kv_both",
    ],
    "dotted": ["-sc.method", "mtp", "--speculative-config.num_speculative_tokens=2", "--max_model_len=4k"],
    "single": ["--spec-method", "mtp", "--spec-tokens", "2", "-pp", "2", "-tp", "2"],
}
HEAD = Repository("head")


@pytest.fixture(scope="module")
def setup(families, tmp_path_factory):
    """A recipe with its real target's config, and its head."""
    linear = tmp_path_factory.mktemp("linear")
    (linear / "config.json").write_text(json.dumps(KIMI_LINEAR))

    def setup(name, args=None, **settings):
        recipe = load_recipe(name, settings | ({} if args is None else {"server.args": args}))
        target = read_target(linear if name == "kimi-linear" else families / "targets" / TARGETS[name][0])
        return recipe, target, design_head(recipe.head, target)

    return setup


def hardware(name):
    count, gpu = re.search(r"on (\d+) ([HB]\d00)", eagle_train.recipes()["recipes"][name]).groups()
    return int(count), gpu


@pytest.fixture(scope="module")
def started(setup, tmp_path_factory):
    """What vLLM makes of each command."""
    if not vllm.PYTHON:
        pytest.skip("EAGLE_TRAIN_VLLM_PYTHON is not set")
    cases, folder = {}, tmp_path_factory.mktemp("started")

    def add(label, name, args=None, gpu=None, **settings):
        recipe, target, head = setup(name, args, **settings)
        head_bytes = 2 * sum(parameter.numel() for parameter in meta_head(head).parameters())
        for kind, words, more in (
            (
                "serve",
                shlex.split(serve_command(recipe, target, HEAD, head)),
                head_bytes,
            ),
            ("extract", extraction_command(recipe, target, head.aux_layers, "states")[1], 0),
        ):
            cases[f"{kind} {label}"] = {
                "arguments": words[words.index("serve") + 1 :],
                "config": target.config.get("text_config", target.config),
                "head": vars(head.attention) | {"layers": head.num_hidden_layers},
                "gpu_bytes": GPUS[gpu or hardware(name)[1]] * GIB,
                "taken_bytes": (TARGETS[name][1] + ACTIVATIONS) * GIB + more,
            }

    for name in TARGETS:
        add(name, name)
    for label, args in OWN_FLAGS.items():
        add(label, "qwen3", args)
    for name in "qwen3.6-27b", "gpt-oss":
        add(f"bare {name}", name, [], "H100")
    for ranks in "124":
        add(f"linear on {ranks}", "kimi-linear", ["-tp", ranks])
    add("too long", "qwen3.6-27b", ["--max-model-len", "256K"])
    files = folder / "cases.json", folder / "results.json"
    files[0].write_text(json.dumps(cases))
    script = Path(vllm.__file__).with_name("in_vllm.py")
    environment = os.environ | vllm.SETTINGS["server.env"] | {"PYTHONPATH": str(CONNECTOR_FOLDER)}
    done = subprocess.run(
        [vllm.PYTHON, "-P", script, *files], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    return json.loads(files[1].read_text())


@pytest.mark.parametrize("name", sorted(set(built_in()) - {"large-target", "smollm2-135m"}))
def test_each_recipes_commands_start_on_its_hardware_as_the_manual_says(setup, started, name):
    (recipe, target, head), (count, gpu) = setup(name), hardware(name)
    serve, extract = started[f"serve {name}"], started[f"extract {name}"]
    assert (serve.get("refusal"), extract.get("refusal")) == (None, None)
    assert (serve["context"], serve["max_model_len"], serve["connector"]) == (target.context, None, None)
    assert serve["gpus"] == extract["gpus"] == count

    findings = command_findings(recipe, target, head)
    shorter = extract["context"] < 0.99 * target.context
    assert [finding.code for finding in findings] == ["does_not_fit"] * shorter
    if shorter:
        told = 1e6 * float(re.search(r"at least ([\d.]+) MB", findings[0].message)[1])
        # The figure leaves out the unused end of each page, which for Kimi-K3 is a fifth of it.
        assert 0.7 < told * extract["context"] / extract["cache_bytes"] <= 1.01

    manual = (Path(__file__).parents[2] / "docs/families.md").read_text().partition("## Hardware")[2]
    row = next(line for line in manual.splitlines() if f"`{name}`" in line)
    context = f"{extract['context'] // 1000},000" if shorter else "all"
    assert f"| {count} {gpu} | {TARGETS[name][1]} | {target.context:,} | {context} |" in row


def test_extraction_starts_without_a_recipes_flags_unless_the_users_length_is_too_long(setup, started):
    assert started["extract bare qwen3.6-27b"]["context"] > 16_000
    assert started["extract bare gpt-oss"]["context"] > 32_000
    (finding,) = command_findings(*setup("qwen3.6-27b", ["--max-model-len", "256K"]))
    assert "refusal" in started["extract too long"]
    assert "262,144 tokens" in finding.message and "does not start" in finding.message


@pytest.mark.parametrize("ranks", "124")
def test_a_head_that_the_cache_cannot_hold_is_an_error(setup, started, ranks):
    findings = command_findings(*setup("kimi-linear", ["-tp", ranks]), extraction=False)
    refused = "refusal" in started[f"serve linear on {ranks}"]
    assert [finding.severity for finding in findings] == ["error"] * refused and refused == (ranks != "4")


@pytest.mark.parametrize("label", OWN_FLAGS)
def test_the_users_own_speculation_and_connector_give_way(setup, started, label):
    serve, extract = started[f"serve {label}"], started[f"extract {label}"]
    own_connector = label in ("whole", "joined")
    assert serve["speculative_config"] == {"method": "eagle3", "model": "head", "num_speculative_tokens": 3}
    assert extract["speculative_config"]["method"] == "extract_hidden_states"
    assert (serve["connector"], extract["connector"]) == (
        "C" if own_connector else None,
        "ChunkedStatesConnector",
    )
    assert (
        extract["max_model_len"] == (4000 if label == "dotted" else -1) and serve["gpus"] == extract["gpus"]
    )
    recipe, target, head = setup("qwen3", OWN_FLAGS[label])
    extracting = shlex.join(extraction_command(recipe, target, head.aux_layers, "states")[1])
    assert "mtp" not in serve_command(recipe, target, HEAD, head) + extracting and "-pp" not in extracting
    told = " ".join(finding.message for finding in command_findings(recipe, target))
    assert "one --speculative-config" in told and ("our connector" in told) == own_connector


def test_the_connector_opens_one_stream_and_writes_from_the_caches_gpu(started):
    assert (started["connector"]["streams"], started["connector"]["devices"]) == (1, ["cuda:3"] * 3)
    file = take(Path(started["connector"]["file"]), [0, 1, 2])
    assert (file.layers, file.ranks_share_tokens, file.stream) == ([2], True, 0)


@pytest.mark.parametrize(
    ("args", "errors", "extraction"),
    [
        ("-tp 8", ["aux_layers"], "--tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel"),
        ("-ep -tp 8", ["aux_layers"], "-ep --tensor-parallel-size 4 --data-parallel-size 2"),
        (
            "-tp 2 -dp 4",
            ["aux_layers"],
            "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel",
        ),
        (
            "-tp 4 -dp 2 -ep --all2all-backend moonep",
            ["aux_layers"],
            "-ep --tensor-parallel-size 4 --data-parallel-size 2",
        ),
        (
            "-pp 8",
            ["engine_support"],
            "--tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel",
        ),
        ("-dp 8 -ep", [], "-dp 8 -ep"),
    ],
)
def test_glm_is_extracted_whole_and_a_layout_that_would_not_serve_is_an_error(
    setup, args, errors, extraction
):
    recipe, target, head = setup("glm-5.1", args.split())
    words = extraction_command(recipe, target, head.aux_layers, "states")[1]
    assert words[3 : words.index("--max-model-len")] == extraction.split()
    assert [f.code for f in command_findings(recipe, target) if f.severity == "error"] == errors
    assert "aux_layers" not in [f.code for f in command_findings(recipe, target, vllm=Vllm("0.28.0"))]
    told = any("so the extraction command has" in f.message for f in command_findings(recipe, target))
    assert told == (extraction != args)


@pytest.mark.parametrize(("value", "final"), [(None, False), ("0", False), ("1", True)])
def test_kimi_k3_has_a_final_state_only_in_the_mixed_stream(setup, value, final):
    variable = "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"
    recipe, target, head = setup("kimi-k3")
    recipe = recipe.model_copy(
        update={"server": recipe.server.model_copy(update={"env": {variable: value} if value else {}})}
    )
    environment, words = extraction_command(recipe, target, head.aux_layers, "states")
    assert environment[variable] == (value or "0") and ("90, 93]" in shlex.join(words)) == final
    if not final:
        with pytest.raises(InputError, match=variable):
            check_extraction(recipe.changed(server={"top_logprobs": False}), target)


@pytest.mark.parametrize(
    ("args", "warned"),
    [
        ("-dp 8", False),
        ("-dp 8 -dpl 8", False),
        ("-tp 16 --nnodes 2", False),
        ("-dp 16 --data-parallel-size-local 8", True),
        ("-dp 2 -tp 8 --nnodes 2", True),
        ("-dp 16 -dpl 8 --data-parallel-hybrid-lb", False),
    ],
)
def test_states_cannot_be_sent_from_a_machine_without_an_api_server(setup, args, warned):
    findings = command_findings(*setup("qwen3", args.split(), **{"server.states_port": 8815}))
    assert [finding.severity for finding in findings] == ["info", *["warning"] * warned]


def test_extraction_drops_what_would_displace_or_refuse_our_connector(setup):
    settings = {"server.env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}
    recipe, target, head = setup("qwen3", ["--kv-offloading-size", "8"], **settings)
    environment, words = extraction_command(recipe, target, head.aux_layers, "states")
    assert (
        environment["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"
        and "--kv-offloading-size" not in words
    )
    assert (
        "segments:True" in (line := serve_command(recipe, target, HEAD, head))
        and "--kv-offloading-size 8" in line
    )


@pytest.mark.parametrize(
    ("name", "own_backend", "ranks"),
    [("kimi-k2.5", True, "8"), ("kimi-k2.5-mla", False, "8"), ("glm-5.1", True, "8"), ("qwen3", False, None)],
)
def test_the_sglang_line(setup, name, own_backend, ranks):
    recipe, target, head = setup(name)
    words = shlex.split(sglang_command(recipe, target, HEAD, replace(head, sliding_window=4096)))
    given = dict(zip(words[3::2], words[4::2], strict=False))
    assert ("--speculative-draft-attention-backend" in given, given.get("--tp-size")) == (own_backend, ranks)
    assert given["--speculative-draft-window-size"] == "4095"
