from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle_train.records import Hyperparameters
from eagle_train.training.schedule import CONTEXT_ROW_COST, Example, cost, plan_steps, rate_factor, share

sizes = st.lists(
    st.tuples(st.integers(0, 5), st.integers(1, 3000), st.integers(1, 300)), min_size=1, max_size=30
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(sizes, st.integers(1, 5), st.integers(50, 600))
def test_every_sample_goes_to_one_rank_and_all_ranks_take_equally_many_batches(rows, ranks, limit):
    step = [
        Example(str(at), str(conversation), prompt, reply)
        for at, (conversation, prompt, reply) in enumerate(sorted(rows))
    ]
    shares = share(step, ranks, limit)
    assert Counter(item for own in shares for batch in own for item in batch) == Counter(step)
    assert len(shares) == ranks and len({len(own) for own in shares}) == 1
    for batch in (batch for own in shares for batch in own if len(batch) > 1):
        assert cost(batch) - CONTEXT_ROW_COST * max(item.prompt_tokens for item in batch) <= limit


def test_ranks_are_balanced_by_cost_not_by_count():
    step = [Example("long", "long", 9000, 100), *(Example(str(at), str(at), 0, 100) for at in range(10))]
    assert sorted(len(own[0]) for own in share(step, 2, 10_000)) == [1, 10]


def test_epochs_are_shuffled_and_weights_set_how_often_a_sample_is_used():
    items = [Example(str(at), str(at), 5, 10, weight=(1, 2, 0.25)[at % 3]) for at in range(300)]
    steps = plan_steps(items, Hyperparameters(epochs=4, batch_tokens=100))
    uses = Counter(item.weight for step in steps for item in step)
    assert (uses[1], uses[2]) == (400, 800) and 70 < uses[0.25] < 130
    assert {len(step) for step in steps[:-1]} == {10}
    assert steps != plan_steps(items, Hyperparameters(epochs=4, batch_tokens=100, seed=1))


def test_the_rate_rises_then_falls():
    assert [rate_factor(step, 6, 0.4) for step in range(6)] == pytest.approx(
        [1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]
    )


def test_the_turns_of_a_long_session_share_a_micro_batch():
    turns = [Example(str(turn), "session", 100_000 + 1000 * turn, 500) for turn in range(12)]
    assert [len(batch) for batch in share(turns, 1, 4096)[0]] == [8, 4]
