"""A setting means the same in a file, after --set, and in Python."""

import json
from functools import reduce
from pathlib import Path

import pytest

from eagle_train.cli.common import parse_settings
from eagle_train.errors import InputError
from eagle_train.recipe.load import load_recipe
from eagle_train.recipe.options import resolve

KWARGS = "generate.chat_template_kwargs"


def at(recipe, key):
    return reduce(getattr, key.split("."), recipe)


@pytest.fixture
def from_file(tmp_path):
    def from_file(text):
        (tmp_path / "mine.yaml").write_text(text)
        return load_recipe(tmp_path / "mine.yaml", {})

    return from_file


@pytest.fixture(params=["nested", "dotted", "--set"])
def typed(request, from_file):
    def typed(key, value):
        if request.param == "--set":
            return resolve(None, {"settings": parse_settings([f"{key}={value}"])})
        key = key.replace(".", ":\n  ", 1) if request.param == "nested" else key
        return from_file(f"{key}: {value}\n")

    return typed


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("generate.max_tokens", "0512", 512),
        ("generate.max_tokens", "0o17", 15),
        ("generate.max_tokens", "1_000", 1000),
        ("generate.max_tokens", "'2e3'", 2000),
        ("train.learning_rate", "1e-3", 0.001),
        ("train.noise", "off", 0.0),
        ("compute.zero_stage", "'2'", 2),
        ("head.draft_vocab_size", "01024", 1024),
        ("head.init", "None", None),
        ("head.aux_layers", "[02, 010, 020]", [2, 10, 20]),
        ("head.aux_layers", "7", [7]),
        ("eval.concurrency", "1,8", [1, 8]),
        ("server.vllm_version", "0.20", "0.20"),
        ("server.vllm_version", "1.10", "1.10"),
        ("target.device", "0", "0"),
        ("tracking.wandb_project", "2025-01-31", "2025-01-31"),
        ("traffic.fields.prompt", "no", "no"),
        ("traffic.keep_replies", '"false"', False),
        ("traffic.keep_replies", '"No"', False),
        ("traffic.keep_replies", '"True"', True),
        ("traffic.keep_replies", "Qwen/*", "Qwen/*"),
        ("traffic.weights", "{2024: 010, no: .5, a.jsonl: 2}", {"2024": 10.0, "no": 0.5, "a.jsonl": 2.0}),
        (KWARGS, '{enable_thinking: "no", a: "False", b: off}', {"enable_thinking": False, "a": False, "b": False}),
        (KWARGS, '{on: "off", a: "07", b: 07, c: 1:30}', {"on": "off", "a": "07", "b": 7, "c": "1:30"}),
        (KWARGS, "{day: 2025-01-31, effort: none, a: None}", {"day": "2025-01-31", "effort": "none", "a": None}),
        ("target.hf_overrides", '{"a":{"b":[1e6,null]}}', {"a": {"b": [1e6, None]}}),
        ("server.urls", "http://localhost:8000", ["http://localhost:8000"]),
        ("server.command", "uv run '/my env/vllm' serve", ["uv", "run", "/my env/vllm", "serve"]),
        ("server.args", "[-tp, 8, --a, 0.90, --b, 007, --c, on]", ["-tp", "8", "--a", "0.90", "--b", "007", "--c", "on"]),
        ("server.args", """-tp 2 --a '{"b":1}'""", ["-tp", "2", "--a", '{"b":1}']),
        ("server.args", "[-tp 2, --a, {b: 0}, --c, d e]", ["-tp", "2", "--a", '{"b": 0}', "--c", "d e"]),
        ("server.args", "-tp\xa02", ["-tp", "2"]),
        ("server.env", "{A: 1, B: 0.10, C: 022, D: off}", {"A": "1", "B": "0.10", "C": "022", "D": "off"}),
        ("server.env", "{A: true, B: False, C: 'true'}", {"A": "1", "B": "0", "C": "true"}),
    ],
)  # fmt: skip
def test_a_value_is_what_its_key_takes(typed, key, value, meant):
    assert repr(at(typed(key, value), key)) == repr(meant)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (KWARGS, "{enable_thinking:false}", "a key in braces has no value. Put a space after"),
        (KWARGS, "{a: 1, enable_thinking=false}", "a key in braces has no value"),
        (KWARGS, "enable_thinking:false", "Put a space after"),
        ("server.env", "{CUDA_VISIBLE_DEVICES: 0,1}", "quote a value"),
        ("traffic.keep_replies", "*Qwen*", "quote a value"),
        ("server.timeout", "1:30", "server.timeout cannot be '1:30'"),
        ("train.epochs", "yes", "train.epochs cannot be 'yes'"),
        ("server.args", '--a {"b":1}', "not in single quotes"),
        ("server.args", "--a 'b", "unclosed quote"),
        ("server.args", "[--a, --max-model-len: 9]", "Write a list"),
        ("server.args", "{max-model-len: 9}", "Write a list"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(typed, key, value, message):
    with pytest.raises(InputError) as raised:
        typed(key, value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("traffic.keep_replies", "False", False),
        ("generate.max_tokens", "1e3", 1000),
        (KWARGS, {"enable_thinking": "false", "n": "5"}, {"enable_thinking": False, "n": "5"}),
        (KWARGS, "{enable_thinking: false}", {"enable_thinking": False}),
        ("server.vllm_version", 0.20, "0.20"),
        ("server.urls", "http://localhost:1", ["http://localhost:1"]),
        ("server.args", ("-tp", 2, "--a", 0.5, "--b", Path("c")), ["-tp", "2", "--a", "0.5", "--b", "c"]),
        ("server.args", "[-tp, 2]", ["-tp", "2"]),
        ("server.env", {"A": 4, "B": True}, {"A": "4", "B": "1"}),
        ("eval.concurrency", 8, [8]),
    ],
)
def test_python_takes_the_same_forms(key, value, meant):
    assert repr(at(resolve(None, {"settings": {key: value}}), key)) == repr(meant)


def test_the_values_of_set_can_be_written_out_again():
    settings = parse_settings(["a=0512", "b={c: 1e3, true: False, d: '1'}"])
    assert json.dumps(settings) == '{"a": 512, "b": {"c": 1000.0, "true": false, "d": "1"}}'


def test_dotted_and_nested_keys_mix(from_file):
    recipe = from_file(
        "extends: smollm2-135m\ntrain.epochs: 3\ntrain:\n  unroll: 5\ngenerate.temperature: null\n"
        "traffic:\n  fields.prompt: req.q\n  weights.a.jsonl: 2\ntarget.hf_overrides.text_config.n: 4\n"
    )
    assert (recipe.train.epochs, recipe.train.unroll, recipe.generate.temperature) == (3, 5, None)
    assert (recipe.traffic.fields.prompt, recipe.traffic.weights) == ("req.q", {"a.jsonl": 2})
    assert recipe.target.hf_overrides == {"text_config": {"n": 4}}


@pytest.mark.parametrize("style", ["|", ">", ""])
def test_flags_may_be_pasted_from_a_shell_script(from_file, style):
    recipe = from_file(f"server:\n  args: {style}\n    -tp 2 \\\n    --enforce-eager\n")
    assert recipe.server.args == ["-tp", "2", "--enforce-eager"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.epochs: 3\ntrain:\n  epochs: 4", "mine.yaml: train.epochs is given twice"),
        ("server:\n  env: {A: 1}\n  env.A: 2", "server.env.A is given twice"),
        ("train.epocs: 3", "Did you mean train.epochs?"),
        ("train:\n  epochs:3", "Put a space after"),
        ("train:\n  epochs:3\n  unroll: 4", "Put a space after"),
        ("extends:qwen3", "Put a space after"),
    ],
)
def test_a_files_mistake_is_named(from_file, text, message):
    with pytest.raises(InputError) as raised:
        from_file(text)
    assert message in str(raised.value)


def test_a_stored_recipe_keeps_the_values_that_made_its_run():
    kwargs = {"enable_thinking:false": None, "a": "false"}
    stored = {"generate": {"chat_template_kwargs": kwargs}, "traffic": {"keep_replies": "true"}}
    recipe = load_recipe(None, {}, stored)
    assert (recipe.generate.chat_template_kwargs, recipe.traffic.keep_replies) == (kwargs, "true")
