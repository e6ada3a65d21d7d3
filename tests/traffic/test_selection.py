"""Folding, duplicates, limits, weights, ids and the held-out splits."""

import random
from collections import Counter
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle_train.errors import InputError

seeded = settings(derandomize=True, max_examples=80, deadline=None, database=None)
# Two words, so that histories often repeat, branch and contain one another.
histories = st.lists(st.sampled_from("ab"), min_size=1, max_size=7).map(tuple)
logs = st.lists(
    st.tuples(histories, st.sampled_from([None, "s", "t"]), st.sampled_from([None, 1])),
    min_size=1,
    max_size=12,
)


def prompts_of(texts):
    return {texts[:end] for end in range(1, len(texts) + 1, 2)}


def splits(found):
    return {
        tuple(prompt): request.split for prompt, request in zip(found.prompts, found.requests, strict=True)
    }


@seeded
@given(st.lists(histories, min_size=1, max_size=12))
def test_folding_equals_comparing_every_pair(load, chat, logged):
    found = load([chat(*texts) for texts in logged])
    prompts = set().union(*map(prompts_of, logged))
    longest = {
        one for one in prompts if not any(other != one and other[: len(one)] == one for other in prompts)
    }
    assert sorted(map(tuple, found.prompts)) == sorted(prompts)
    assert found.summary["conversations"] == len(found.rows) == len(longest)
    names = [name for name, _ in groupby(request.conversation for request in found.requests)]
    assert len(names) == len(set(names)) == len(longest)
    for _, turns in groupby(found.requests, lambda request: request.conversation):
        lengths = [len(request.messages) for request in turns]
        assert lengths == sorted(lengths)


@seeded
@given(logs, st.randoms(use_true_random=False))
def test_every_logged_request_is_replayed_whatever_the_order(load, chat, logged, draw):
    rows = [chat(*texts, session_id=session, seed=seed) for texts, session, seed in logged]
    found = load(rows)
    replayed = {
        (tuple(prompt), r.sampling.seed) for prompt, r in zip(found.prompts, found.requests, strict=True)
    }
    assert replayed >= {(max(prompts_of(texts), key=len), seed) for texts, _, seed in logged}
    draw.shuffle(rows)
    named = {(request.key, request.conversation) for request in found.requests}
    assert {(request.key, request.conversation) for request in load(rows).requests} == named
    again = load(found.rows)
    assert {row["id"] for row in again.rows} == {row["id"] for row in found.rows}
    assert {request.key for request in again.requests} == {request.key for request in found.requests}


@seeded
@given(logs, st.sampled_from([0.01, 0.45]), st.sampled_from([1, 9]))
def test_no_history_crosses_a_split_and_no_split_is_empty(load, chat, logged, share, cap):
    rows = [chat(*texts, session_id=session, seed=seed) for texts, session, seed in logged]
    found = load(rows + [chat(text) for text in "xyz"], hold_out=True, held_out_share=share, held_out_cap=cap)
    pairs = {(tuple(prompt), r.split) for prompt, r in zip(found.prompts, found.requests, strict=True)}
    assert len(pairs) == len(splits(found))
    conversations = {(request.conversation, request.split) for request in found.requests}
    assert len(conversations) == len({name for name, _ in conversations})
    sizes = Counter(split for _, split in conversations)
    assert sizes["train"] and 1 <= sizes["validation"] <= cap and 1 <= sizes["test"] <= cap


def test_written_rows_keep_the_settings_of_a_turn_that_branches_share(load, chat):
    for seeds in ((1, 2), (2, 1)):
        branches = [
            chat("q", "a", text, session_id="s", seed=seed) for text, seed in zip("xy", seeds, strict=True)
        ]
        for seed in seeds:
            rows = load([chat("q", session_id="s", seed=seed), *branches]).rows
            assert load(rows).requests[0].sampling.seed == seed


def test_each_turn_keeps_its_own_settings_and_its_own_history(load, chat):
    first, second = chat("q1", temperature=0.1), chat("q1", "<think>hm</think> a1", "q2", temperature=0.2)
    third = chat("q1", "a1", "q2", "a2", "q3", temperature=0.3)
    found = load([third, first, second])
    for read in (found, load(found.rows)):
        assert [request.messages for request in read.requests] == [
            row["messages"] for row in (first, second, third)
        ]
        assert [request.sampling.temperature for request in read.requests] == [0.1, 0.2, 0.3]
        assert len(read.rows) == 1


def test_duplicates_are_counted_and_the_heavier_source_keeps_them(load, chat):
    found = load([chat("a"), chat("b"), chat("a", "reply")], [chat("b"), chat("c")], weights={"1.json*": 2.5})
    assert {r.messages[0]["content"]: (r.weight, r.source[-7:]) for r in found.requests} == {
        "a": (1, "0.jsonl"),
        "b": (2.5, "1.jsonl"),
        "c": (2.5, "1.jsonl"),
    }
    assert found.lines == {"duplicate": [1, 2]}


def test_a_weight_that_matches_nothing_is_reported(load, chat, caplog, monkeypatch):
    monkeypatch.setattr("eagle_train.progress.log.propagate", True)
    load([chat("a")], weights={"typo.jsonl": 2})
    assert "typo.jsonl" in caplog.text


def test_ids(load, chat):
    rows = [chat("a", id="row-1"), chat("b", id=7), chat("c", id=7), chat("d", session_id="ann@example.com")]
    found = load([*rows, chat("e", session_id="s"), chat("f", session_id="s")])
    names = [request.conversation for request in found.requests]
    assert (names[0], names[4:]) == ("row-1", ["s", "s"])
    assert names[1] != names[2] and names[1].startswith("7~")
    assert "ann" not in names[3]
    assert [request.conversation for request in load(found.rows).requests] == names


def test_a_limit_samples_all_of_every_source_and_grows_by_extension(load, chat):
    sources = [chat(f"big {n}", "a", "q") for n in range(900)], [chat(f"small {n}") for n in range(100)]
    few, many = ({texts[0] for texts in load(*sources, limit=limit).texts} for limit in (10, 200))
    assert few < many and len(many) == 200
    assert [sum(text.startswith("small") for text in chosen) for chosen in (few, many)] == [1, 20]
    thirds = Counter(int(text[4:]) // 300 for text in many if text.startswith("big"))
    assert all(40 <= thirds[third] <= 80 for third in range(3))


def test_a_turn_cap_draws_from_the_whole_conversation(load, chat):
    found = load([chat(*(f"{n} {turn}" for turn in range(20))) for n in range(30)], max_turns=3)
    assert set(Counter(request.conversation for request in found.requests).values()) == {3}
    assert {len(prompt) for prompt in found.prompts} == set(range(1, 20, 2))


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello")])
def test_splits_survive_reordering_added_traffic_and_growth(load, chat, opening):
    def read(count, *more):
        rows = [chat(*opening, f"q{n}", *more) for n in range(count)]
        random.Random(count).shuffle(rows)
        found = splits(load(rows, hold_out=True, held_out_share=0.1))
        return {prompt: split for prompt, split in found.items() if len(prompt) == len(opening) + 1}

    before = read(500)
    assert all(30 <= Counter(before.values())[split] <= 70 for split in ("validation", "test"))
    assert before.items() <= read(800, "a", "more").items()


def test_branches_of_one_opening_share_a_split(load, chat):
    found = load([chat(f"q{n}", reply, "more") for n in range(100) for reply in "abc"], hold_out=True)
    assert len({(prompt[0], split) for prompt, split in splits(found).items()}) == 100
    assert found.summary["splits"]["test"]["conversations"] % 3 == 0


def test_the_cap_holds_and_added_traffic_never_holds_out_what_was_trained_on(load, chat):
    small, large = (
        splits(load([chat(f"q{n}") for n in range(count)], hold_out=True, held_out_cap=5))
        for count in (300, 900)
    )
    assert Counter(large.values()) == {"train": 890, "validation": 5, "test": 5}
    assert all(large[prompt] == "train" for prompt, split in small.items() if split == "train")


def test_three_distinct_conversations_are_needed_to_hold_out(load, chat):
    rows = [chat("a"), chat("a", temperature=1), chat("b")]
    assert {request.split for request in load(rows).requests} == {"train"}
    with pytest.raises(InputError, match="three distinct"):
        load(rows, hold_out=True)
    assert set(splits(load([*rows, chat("c")], hold_out=True)).values()) == {"train", "validation", "test"}
