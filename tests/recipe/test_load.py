import pytest

from eagle_train.errors import InputError
from eagle_train.recipe.load import built_in, load_recipe

TEXT = "extends: smollm2-135m\ntrain:\n  learning_rate: 1e-3  # café\nhead:\n  aux_layers: [27, 2, 15]\n"


def loaded(tmp_path, text, **overrides):
    (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(tmp_path / "mine.yaml", overrides)


@pytest.mark.parametrize("name", built_in())
def test_each_built_in_recipe_names_its_target(name):
    assert bool(load_recipe(name, {}).target.model) == (name != "large-target")


@pytest.mark.parametrize(
    "data", [TEXT, TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n")]
)
def test_a_file_extends_another_and_overrides_win(tmp_path, data):
    recipe = loaded(tmp_path, data, **{"generate.max_tokens": 7})
    assert (recipe.train.learning_rate, recipe.head.aux_layers) == (0.001, [2, 15, 27])
    assert (recipe.generate.temperature, recipe.generate.max_tokens) == (0, 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epocs: 3", "mine.yaml: there is no setting train.epocs. Did you mean train.epochs?"),
        ("trian:\n  epochs: 3", "Did you mean train?"),
        ("head:\n  unroll: 3", "Did you mean train.unroll?"),
        (
            "train:\n  optimizer: moun",
            "train.optimizer cannot be 'moun'. It must be 'muon' or 'adamw'. Did you mean muon?",
        ),
        ("head:\n  draft_vocab_size: ful", "Did you mean full?"),
        ("train:\n  unroll: 0", "train.unroll cannot be 0. It must be greater than or equal to 1."),
        ("head:\n  aux_layers: [2, 2]", "listed twice"),
        ("train:\n  epochs: 3\n  epochs: 4", "line 3 is not valid YAML: 'epochs' is given twice"),
        ("train:\n\tepochs: 3", "line 2 is not valid YAML"),
        ("a: &a [1]\nb: *a", "aliases are not supported"),
        ("- train", "is not a recipe"),
        ("# nothing", "is empty"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: kimi-k25", "Did you mean kimi-k2.5?"),
        ("version: 2", "Upgrade eagle-train"),
        ("#" * (1 << 20) + "\n", "over 1 MB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, message):
    with pytest.raises(InputError) as raised:
        loaded(tmp_path, text)
    assert message in str(raised.value)
