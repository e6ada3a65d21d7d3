import math
import os
import random

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle_train.files import digest
from eagle_train.records import Sample, TopLogprobs
from eagle_train.store.damage import Damaged
from eagle_train.store.journal import WINDOW, Journal
from eagle_train.store.keys import KEY, positions
from tests.support.stores import keys_of

FIRST = Sample(digest("a"), [1, 2, 70_000], [3], True, TopLogprobs([[3, 4]], [[-0.1, -math.inf]]))
SECOND = Sample(digest("b"), [1, 2, 4], [5, 2**31 - 1], unconstrained=True)


def written(folder, samples):
    journal = Journal(folder)
    for member in samples:
        journal.add(member)
    return journal


def contents(folder):
    journal = Journal(folder)
    return list(map(journal.read, journal))


def session(seed, turns, each):
    chance, history = random.Random(seed), []
    for turn in range(turns):
        history = history + [chance.randrange(160_000) for _ in range(each)]
        yield Sample(digest([seed, turn]), history, [chance.randrange(160_000) for _ in range(each // 10)])


@pytest.mark.parametrize("name", ["records", "tokens"])
def test_a_reply_that_was_cut_short_is_made_again(tmp_path, name):
    written(folder := tmp_path / "replies", [FIRST, SECOND])
    os.truncate(folder / name, (folder / name).stat().st_size - 7)
    assert contents(folder) == [FIRST]
    longer = Sample(digest("c"), list(range(99)), [1])
    written(folder, [longer, SECOND])
    assert contents(folder) == [FIRST, longer, SECOND]


@pytest.mark.parametrize("bits", [4, 0xC0])
def test_no_flipped_byte_gives_other_tokens(tmp_path, bits):
    written(folder := tmp_path / "replies", [FIRST, SECOND])
    whole = {name: (folder / name).read_bytes() for name in ("records", "tokens")}
    for name, data in whole.items():
        for at in range(len(data)):
            (folder / name).write_bytes(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :])
            try:
                contents(folder)
            except Damaged:
                Journal(folder).tree.mend()
            assert contents(folder) in ([], [FIRST], [FIRST, SECOND])
            for each, original in whole.items():
                (folder / each).write_bytes(original)


def test_damage_to_the_first_reply_loses_only_those_of_its_window(tmp_path):
    samples = [Sample(digest(at), [1, 2, at], [3]) for at in range(WINDOW + 2)]
    journal = written(tmp_path / "replies", samples)
    assert [journal.record(each.key).shared for each in samples[WINDOW - 1 :]] == [2, 0, 2]
    with (journal.folder / "records").open("r+b") as records:
        records.write(bytes(8))
    assert contents(journal.folder) == samples[WINDOW:]


def test_a_session_takes_less_room_than_its_distinct_tokens_as_int32(tmp_path, sizes):
    turns = [turn for seed in range(3) for turn in session(seed, 20, 500)]
    random.Random(0).shuffle(turns)
    journal = written(tmp_path / "replies", turns)
    assert contents(journal.folder) == turns and journal.tree.size() < 3 * 3 * 20 * 550
    assert journal.tree.tokens(journal.record(turns[0].key), len(turns[0].prompt)).tolist() == turns[0].reply


def test_what_is_removed_cannot_be_unpacked_from_the_file(tmp_path):
    secret = Sample(digest("s"), [1, 2, *b"the secret"], [9])
    journal = written(tmp_path / "replies", [secret, FIRST, SECOND])

    def unpacked():
        data, start = (journal.folder / "tokens").read_bytes(), zstandard.FRAME_HEADER
        return b"".join(
            zstandard.ZstdDecompressor().decompressobj().decompress(start + rest)
            for rest in data.split(start)[1:]
        )

    assert b"the secret" in unpacked()
    journal.keep_only(keys_of([FIRST, SECOND]))
    assert b"th" not in unpacked() and contents(journal.folder) == [FIRST, SECOND]


@pytest.mark.parametrize("wanted", [[FIRST, SECOND], [SECOND]], ids=["all", "some"])
def test_only_the_wanted_replies_are_borrowed(tmp_path, wanted):
    lender = written(tmp_path / "lender", [FIRST, SECOND])
    Journal(tmp_path / "borrower").borrow(lender, keys_of(wanted))
    assert contents(tmp_path / "borrower") == wanted


HALVES = st.tuples(st.integers(0, 3), st.integers(0, 3))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(HALVES), st.lists(HALVES, unique=True))
def test_keys_that_begin_alike_are_told_apart(keys, among):
    found = positions(*(np.array(each, np.uint64).reshape(-1).view(KEY) for each in (keys, among)))
    assert found.tolist() == [among.index(key) if key in among else -1 for key in keys]
