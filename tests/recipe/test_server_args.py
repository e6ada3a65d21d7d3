import pytest

from eagle_train.cli.common import parse_settings
from eagle_train.errors import InputError
from eagle_train.recipe.load import load_recipe

PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


def test_extra_flags_add_up_through_files_and_arguments(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text("extends: qwen3\nserver.extra_args: --max-model-len 4096")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nserver:\n  extra_args: [-tp, 2]")
    recipe = load_recipe(tmp_path / "b.yaml", {"server.extra_args": "--enforce-eager"})
    assert recipe.server.args == [*PARSERS, "--max-model-len", "4096", "-tp", "2", "--enforce-eager"]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("-tp=2", "--names a b --eager --cc.x 1 -tp=2"),
        ("--names c --no-eager", "--tensor_parallel_size 8 --cc.x 1 --names c --no-eager"),
        ("--cc.y -1", "--tensor_parallel_size 8 --names a b --eager --cc.x 1 --cc.y -1"),
    ],
)
def test_an_extra_flag_takes_the_place_of_its_namesake(extra, expected):
    settings = {
        "server.extra_args": extra,
        "server.args": "--tensor_parallel_size 8 --names a b --eager --cc.x 1",
    }
    assert load_recipe(None, settings).server.args == expected.split()


def test_replacing_the_flags_names_those_that_are_dropped(tmp_path, caplog):
    mine = ["--tool_call_parser=mine", "--api-key=hush"]
    (tmp_path / "a.yaml").write_text(f"extends: qwen3\nserver.args: {mine}")
    assert load_recipe(tmp_path / "a.yaml", {"server.args": ["-tp", "2"]}).server.args == ["-tp", "2"]
    file, arguments = caplog.messages
    assert "a.yaml: " in file and "drops --enable-auto-tool-choice, --reasoning-parser. " in file
    assert "drops --tool_call_parser, --api-key. " in arguments and "server.extra_args" in arguments


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"server.args": [*PARSERS, "-tp", 2]}, [*PARSERS, "-tp", "2"]),
        ({"server.args": [], "server.extra_args": "-tp 2"}, ["-tp", "2"]),
    ],
)
def test_nothing_is_said_where_nothing_is_lost_by_mistake(caplog, settings, expected):
    assert load_recipe("qwen3", settings).server.args == expected and not caplog.messages


def test_a_run_stores_the_sum_and_passes_it_on(caplog):
    extra = {"server.extra_args": "-tp 2"}
    stored = load_recipe("qwen3", extra).model_dump(mode="json")
    assert "extra_args" not in stored["server"]
    assert load_recipe(None, extra, stored).server.args == [*PARSERS, "-tp", "2"]
    assert load_recipe(None, {"server.args": PARSERS}, stored).server.args == PARSERS
    assert "drops -tp. " in caplog.text


def test_a_second_set_of_extra_flags_is_refused_and_not_lost():
    with pytest.raises(InputError, match="all the flags in one"):
        parse_settings(["server.extra_args=--enforce-eager", "server.extra_args=-tp 2"])
