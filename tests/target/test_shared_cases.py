"""Targets that were once misread, from the folder that EAGLE_TRAIN_SHARED names."""

import pytest
import transformers

from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.target.weights import Weights
from tests.support.mock_server import Mock, serving
from tests.support.runs import cli_json, codes, lines


@pytest.fixture
def cases(families):
    return families.parent / "cases"


def inputs(case):
    return "--target", case / "target", "--traffic", case / "requests.jsonl", "--max-tokens", 4


def test_developer_role(cases):
    case = cases / "developer-role"
    system = {"role": "system", "content": "You help in a library.\n\nAnswer in one sentence."}
    prompts = transformers.AutoTokenizer.from_pretrained(case / "target").apply_chat_template(
        [[system, row["messages"][-1]] for row in lines(case / "requests.jsonl")],
        add_generation_prompt=True,
        return_dict=False,
    )
    estimates = cli_json("plan", *inputs(case), "--sample", 3)["estimates"]
    assert estimates["replies_measured"] and estimates["requests"] == 3
    assert estimates["prompt_tokens"] == sum(map(len, prompts))


@pytest.mark.parametrize("name", ["gemma3", "ministral3"])
def test_head_rope_advice(cases, name):
    rope = "head.rope={rope_type: default, rope_theta: 1000000}"
    result = cli_json("plan", "--target", cases / "head-rope-advice" / name, "--set", rope)
    assert result["head_config"]["rope_parameters"] == {"rope_theta": 1000000, "rope_type": "default"}


def test_minimax_m2_rotary_dim(cases):
    rope = cli_json("plan", "--target", cases / "minimax-m2-rotary-dim/target")["head_config"][
        "rope_parameters"
    ]
    assert (rope["partial_rotary_factor"], rope["rope_theta"]) == (0.5, 5000000)


def test_minimax_m3_final_norm(cases, tmp_path):
    case = cases / "minimax-m3-final-norm"
    assert read_target(case / "target").norm_offset == 1.0
    (tmp_path / "states").mkdir()
    with serving(Mock(case / "target", tmp_path / "states")) as mock:
        cli_json("distill", *inputs(case), "--epochs", 1, "--server", mock.url, "--out", tmp_path / "run")


def test_nemotron_h_target(cases):
    case = cases / "nemotron-h-target"
    result = cli_json("plan", *inputs(case), "--sample", 3)
    assert result["head_config"]["rms_norm_eps"] == 1e-5 and "rope_choice" in codes(result)
    read = read_tensors(spec := read_target(case / "target"))
    stored = Weights(spec.repository)
    assert read.embedding.equal(stored["backbone.embeddings.weight"])
    assert read.stored_norm.equal(stored["backbone.norm_f.weight"])
    assert read.lm_head.equal(stored["lm_head.weight"])
