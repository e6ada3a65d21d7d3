import math
from dataclasses import replace

import pytest

from eagle_train import InputError
from eagle_train.drafts.kinds import meta_head
from eagle_train.recipe.model import Recipe, TrainSettings
from eagle_train.records import GroupedSpec, Hyperparameters
from eagle_train.training.defaults import hyperparameters_for, unrecorded_hyperparameters
from tests.support.blocks import DSPARK
from tests.support.synthetic import SPEC

PLAIN = Hyperparameters(batch_tokens=1000, sorted_steps=10)


def wide(width):
    sizes = {"hidden_size": width, "target_hidden_size": width, "intermediate_size": 3 * width}
    return replace(SPEC, num_attention_heads=width // 64, attention=GroupedSpec(1, 64), **sizes)


def method(tokens, width=512, **sections):
    return hyperparameters_for(Recipe().changed(**sections), wide(width), tokens)


def test_traffic_is_repeated_more_the_scarcer_it_is_beside_the_head():
    epochs = [method(tokens).epochs for tokens in (1e3, 1.5e5, 1e7)]
    assert epochs[0] == 10 > epochs[1] > epochs[2] == 3
    assert method(1e7, width=7168).epochs == 10
    assert method(1e3).noise > method(1.5e5).noise > method(1e7).noise > 0
    assert method(1e3, train={"epochs": 1}).noise == 0
    assert method(1e3).state_loss > method(1.5e5).state_loss > method(1e7).state_loss == 0
    assert method(1e3, train={"epochs": 50}).state_loss == method(1e3).state_loss


def test_streamed_states_get_no_added_epochs():
    assert method(1e3, store={"max_gb": 1.0}).epochs == 3


@pytest.mark.parametrize("width", [512, 7168])
@pytest.mark.parametrize("tokens", [0, 100, 1e5, 1e7, 1e10])
def test_the_rate_and_the_decay_stay_in_bounds_at_any_size(tokens, width):
    chosen = method(tokens, width)
    assert 0.0719 < chosen.learning_rate * math.sqrt(width) < 0.1901
    steps_an_epoch = math.ceil(tokens / chosen.batch_tokens)
    assert 512 <= chosen.batch_tokens <= 2**20 and chosen.weight_decay > 0
    assert chosen.learning_rate * chosen.weight_decay * steps_an_epoch < 0.2001


@pytest.mark.parametrize("head", [{}, {"init": "old"}])
def test_the_step_grows_with_the_data_and_not_with_the_ranks(head):
    epochs = 100, 1e6, 1e7, 100 * 2**18, 400 * 2**18, 1e10
    for ranks in (1, 64):
        steps = [method(tokens, 64, head=head, compute={"nproc": ranks}).batch_tokens for tokens in epochs]
        assert steps == [512, 10_000, 100_000, 2**18, 2**19, 2**20]


def test_a_run_that_recorded_no_defaults_keeps_those_of_its_release():
    chosen = [unrecorded_hyperparameters(TrainSettings(), wide(576), tokens) for tokens in (100, 1e6, 1e10)]
    assert chosen == [
        Hyperparameters(batch_tokens=size, learning_rate=0.072 / 24) for size in (512, 10_000, 32_768)
    ]


def test_what_is_set_wins_even_if_it_is_zero():
    off = {"noise": 0, "state_loss": 0, "weight_decay": 0, "momentum": 0.95}
    given = {"epochs": 3, "learning_rate": 0.003, "fitted_start": False, "freeze_output": False}
    assert method(1e5, train=off | given) == replace(PLAIN, learning_rate=0.003)


def test_a_lower_rate_also_slows_the_decay():
    assert method(1e6, train={"learning_rate": 1e-5}).weight_decay == method(1e6).weight_decay


def test_a_continued_head_gets_no_aid_unless_asked():
    head = {"init": "old"}
    assert method(1e5, 576, head=head) == replace(PLAIN, learning_rate=0.072 / 24)
    assert method(1e5, head=head, train={"noise": 0.3}).noise == 0.3
    with pytest.raises(InputError, match="would undo the head"):
        method(1e5, head=head, train={"fitted_start": True})
    with pytest.raises(InputError, match="as wide as the target"):
        recipe = Recipe().changed(head=head, train={"state_loss": 1.0})
        hyperparameters_for(recipe, replace(SPEC, target_hidden_size=32), 1e5)


@pytest.mark.parametrize("sections", [{}, {"train": {"epochs": 2}}, {"store": {"max_gb": 1.0}}])
def test_a_block_draft_has_every_anchor_and_shorter_blocks_where_ten_epochs_are_too_few(sections):
    spec = replace(DSPARK, hidden_size=512, target_hidden_size=512)
    tokens = sum(weight.numel() for weight in meta_head(spec).inner().values()) / 5
    scarce, ample = (hyperparameters_for(Recipe().changed(**sections), spec, tokens / n) for n in (11, 10))
    assert (scarce.anchors, scarce.block_decay, ample.anchors, ample.block_decay) == (1, 0.5, 0.5, 0.8)


@pytest.mark.parametrize("head", [{}, {"init": "old"}])
@pytest.mark.parametrize("key", ["anchors", "block_decay"])
def test_a_block_drafts_keys_win_and_are_refused_for_eagle3(key, head):
    assert (
        getattr(hyperparameters_for(Recipe().changed(head=head, train={key: 0.3}), DSPARK, 100), key) == 0.3
    )
    with pytest.raises(InputError, match=f"train.{key} does not apply to head.kind=eagle3"):
        method(1e5, head=head, train={key: 0.3})


@pytest.mark.parametrize("tokens", [100, 1e9])
def test_a_changed_step_decay_sets_the_blocks_lengths_unless_they_have_their_own(tokens):
    for train, want in ({"step_decay": 1.0}, 1.0), ({"step_decay": 1.0, "block_decay": 0.6}, 0.6):
        assert hyperparameters_for(Recipe().changed(train=train), DSPARK, tokens).block_decay == want


@pytest.mark.parametrize(("tokens", "epochs"), [(1e5, 4), (1e7, 3), (1e10, 3)])
def test_a_generation_keeps_its_parents_aids_and_takes_fewer_and_gentler_steps(tokens, epochs):
    recipe, parent = Recipe().changed(head={"init": "old"}), method(1e3)
    chosen = hyperparameters_for(recipe, wide(512), tokens, parent)
    assert (chosen.epochs, chosen.state_loss, chosen.freeze_output, chosen.fitted_start) == (
        epochs,
        14,
        True,
        False,
    )
    assert (
        chosen.learning_rate < 0.51 * parent.learning_rate
        and method(tokens).batch_tokens * 0.7 < chosen.batch_tokens <= 2**20
    )
    assert hyperparameters_for(recipe, wide(512), tokens, PLAIN) == method(tokens, head={"init": "old"})
