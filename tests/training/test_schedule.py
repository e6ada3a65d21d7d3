import random
import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle_train.records import Hyperparameters
from eagle_train.training.examples import Examples
from eagle_train.training.schedule import LONG_PROMPT, Schedule, rate_factor
from tests.support.lengths import chats, examples_of, numbers, sessions

TODAY = Hyperparameters(sorted_steps=10)
seeded = settings(derandomize=True, max_examples=80, deadline=None, database=None)
turns = st.lists(st.tuples(st.integers(1, 2 * LONG_PROMPT), st.integers(1, 60)), min_size=1, max_size=4)
conversations = st.lists(st.tuples(turns, st.sampled_from([1, 1, 0.3, 2.5])), min_size=1, max_size=12)


def rows_of(drawn):
    return [(at, *turn, weight) for at, (own, weight) in enumerate(drawn) for turn in own]


def steps_of(rows, hyper):
    return [numbers(step) for step in Schedule(examples_of(rows), hyper)]


def as_released(rows, hyper):
    """The steps of the releases whose `start.json` has version 1 or 2."""
    whole = [list(own) for _, own in groupby(range(len(rows)), lambda at: rows[at][0])]
    steps, filled = [], hyper.batch_tokens
    for epoch in range(hyper.epochs):
        chance = random.Random(f"{hyper.seed}/{epoch}")
        drawn = [own for own in whole for _ in range(int(rows[own[0]][3] + chance.random()))]
        chance.shuffle(drawn)
        for at in (at for own in drawn for at in own):
            if filled >= hyper.batch_tokens:
                steps.append([])
                filled = 0
            steps[-1].append(at)
            filled += rows[at][2]
    return steps


@seeded
@given(conversations, st.integers(0, 5), st.integers(1, 400), st.integers(-1, 2))
def test_a_run_of_an_earlier_release_keeps_its_steps(drawn, epochs, tokens, seed):
    hyper = Hyperparameters(epochs=epochs, batch_tokens=tokens, seed=seed)
    assert steps_of(rows_of(drawn), hyper) == as_released(rows_of(drawn), hyper)


@seeded
@given(conversations, st.integers(1, 5), st.integers(1, 400))
def test_steps_are_just_full_have_whole_conversations_and_can_be_taken_up_anywhere(drawn, epochs, tokens):
    rows, hyper = rows_of(drawn), replace(TODAY, epochs=epochs, batch_tokens=tokens)
    steps, schedule = steps_of(rows, hyper), Schedule(examples_of(rows), hyper)
    sizes = [[rows[at][2] for at in step] for step in steps]
    assert all(sum(size[:-1]) < tokens for size in sizes) and all(sum(size) >= tokens for size in sizes[:-1])
    order = [at for step in steps for at in step]
    for at, following in zip(order, [*order[1:], None], strict=False):
        assert following == at + 1 or at + 1 == len(rows) or rows[at + 1][0] != rows[at][0]
    assert all(order.count(at) == epochs for at, row in enumerate(rows) if row[3] == 1)
    assert [numbers(schedule[at]) for at in reversed(range(len(schedule)))] == steps[::-1]


def test_epochs_are_shuffled_and_weights_set_how_often_a_sample_is_used():
    rows = [(at, 5, 10, (1, 2, 0.25)[at % 3]) for at in range(300)]
    hyper = replace(TODAY, epochs=4, batch_tokens=100)
    steps = steps_of(rows, hyper)
    uses = Counter(rows[at][3] for step in steps for at in step)
    assert (uses[1], uses[2]) == (400, 800) and 70 < uses[0.25] < 130
    assert steps != steps_of(rows, replace(hyper, seed=1)) and len(set(map(tuple, steps))) == len(steps)


def test_todays_order_never_changes():
    """Or a stopped run would go on with other samples. These are the steps of the first release to have it."""
    rows = [(at, 1500 * at, 10, 1.5) for at in range(6)]
    steps = steps_of(rows, Hyperparameters(epochs=2, batch_tokens=30, sorted_steps=2))
    assert steps == [[5, 4, 4], [3, 1, 2], [5, 0, 1], [5, 4, 2], [1, 2, 1], [3, 3, 0]]


@pytest.mark.parametrize(("history", "together"), [(LONG_PROMPT + 500, False), (LONG_PROMPT + 501, True)])
def test_long_sessions_meet_in_a_step_but_stay_spread_over_the_epoch(history, together):
    rows = sessions(100, turns=2, history=history) + chats(20_000, first=100)
    steps = steps_of(rows, replace(TODAY, epochs=1, batch_tokens=16_000))
    with_one = [number for number, step in enumerate(steps) if min(step) < 200]
    assert len(with_one) < 22 if together else len(with_one) > 50
    assert max(np.diff(with_one)) <= 11 and with_one[0] < 10 and with_one[-1] > len(steps) - 15


@pytest.mark.parametrize(("each", "tokens"), [(1, 1), (1, 2**18), (20, 2**20)])
def test_it_holds_under_40_bytes_a_request_with_its_examples(each, tokens):
    count, hyper = 50_000, replace(TODAY, epochs=4, batch_tokens=tokens)
    Schedule(examples_of(chats(3)), hyper)[0]  # numpy imports some modules on first use.
    tracemalloc.start()
    conversation, sizes = np.arange(count, dtype=np.int32) // each, np.full((2, count), 80, np.int32)
    schedule = Schedule(Examples(np.zeros(count, "V16"), conversation, *sizes, np.ones(count)), hyper)
    del conversation
    schedule[len(schedule) // 2]
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40 * count and peak < 90 * count


def test_the_rate_rises_then_falls():
    assert [rate_factor(step, 6, 0.4) for step in range(6)] == pytest.approx(
        [1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]
    )
