import json
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eagle_train.errors import InputError
from eagle_train.files import partial_of
from eagle_train.store import shards, upkeep
from eagle_train.store.damage import Damaged
from eagle_train.store.eight_bit import to_eight_bits
from eagle_train.store.features import FeatureStore
from eagle_train.store.keys import as_text
from eagle_train.store.raw import RawFile
from eagle_train.store.tree import TokenTree
from tests.support.runs import shard_bytes, snapshot
from tests.support.runs import shards as shards_in
from tests.support.stores import assert_holds, copies_in, filled, keyed, keys_of, rows_of, zero_second_half
from tests.support.synthetic import random_tokens

EVENTS = st.one_of(
    st.tuples(st.just("add"), st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=8), max_size=4)),
    st.tuples(st.sampled_from(["remove", "remove", "damage", "reopen"]), st.integers(0, 99)),
)


def recaptured(folder, samples):
    """Do as a run does after damage, and return the keys that it captured again."""
    store, by_key = filled(folder, []), {member.key: member for member in samples}
    store.tree.mend()
    store.mend(keys_of(samples))
    lost = list(as_text(store.lost()))
    for key in reversed(lost):
        store.add(by_key[key])
    return lost


@settings(
    derandomize=True,
    max_examples=70,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(EVENTS, min_size=4, max_size=14))
def test_each_needed_prefix_is_on_disk_once_and_nothing_else(tmp_path_factory, sizes, events):
    folder, kept, ever = tmp_path_factory.mktemp("store"), [], []
    store = filled(folder, [])
    for event, value in events:
        if event == "add":
            for tokens in value:
                ever.append(keyed(tokens, len(ever)))
                kept.append(ever[-1])
                store.add(ever[-1])
        elif event == "remove" and kept:
            store.remove(keys_of([kept.pop(value % len(kept))]))
        elif event == "damage" and (paths := shards_in(folder)):
            damaged = paths[value % len(paths)]
            damaged.write_bytes(b"\1" * damaged.stat().st_size)
            assert recaptured(folder, kept) and not damaged.exists()
            store = filled(folder, [])
        else:
            store = filled(folder, [])
        assert_holds(store, kept)
    assert_holds(FeatureStore(folder), kept)
    needed = rows_of(kept)
    assert all(copies_in(folder, row) == (row in needed) for row in rows_of(ever))
    assert all(copies_in(folder, bytes.fromhex(each.key)) == (each.key in store) for each in ever)
    assert store.size() - store.tree.size() == sum(path.stat().st_size for path in shards_in(folder))


def chats(count):
    """With one system prompt."""
    return [keyed(random_tokens(9, 99) + random_tokens(20, seed), prompt_length=20) for seed in range(count)]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 10_000)


def test_a_shard_is_never_over_its_size_unless_one_sample_is(tmp_path, small_shards):
    samples = [*chats(10), keyed(random_tokens(200, 7)), *chats(20)[10:]]
    filled(tmp_path, samples)
    *small, large = sorted(path.stat().st_size for path in shards_in(tmp_path))
    assert 5 <= len(small) <= 8 and max(small) <= 10_000 < large
    assert_holds(FeatureStore(tmp_path), samples)


@pytest.mark.parametrize(
    "damage",
    [zero_second_half, lambda path: os.truncate(path, path.stat().st_size - 1), lambda path: path.unlink()],
    ids=["zeroed", "cut", "deleted"],
)
def test_a_damaged_shard_is_never_read_and_only_its_samples_are_captured_again(
    tmp_path, small_shards, damage, caplog, monkeypatch
):
    monkeypatch.setattr(upkeep, "SECONDS_AT_A_START", 0)
    store = filled(tmp_path, samples := chats(12))
    first, size = shards_in(tmp_path)[0], shard_bytes(tmp_path)
    its = [member.key for member in samples if store.record(member.key).shard == 1]
    damage(first)
    assert not recaptured(tmp_path, samples)
    with pytest.raises(Damaged, match=first.name):
        FeatureStore(tmp_path).read(its[-1])
    assert recaptured(tmp_path, samples) == its and f"{first} is damaged" in caplog.text
    assert_holds(FeatureStore(tmp_path), samples)
    assert not first.exists() and shard_bytes(tmp_path) == size
    caplog.clear()
    assert not recaptured(tmp_path, samples) and not caplog.text


def test_every_flipped_byte_of_a_shard_is_found(tmp_path, sizes):
    store = filled(tmp_path, [member := keyed([1, 2, 3, 4, 5, 6], prompt_length=4)], "int8")
    (path,) = shards_in(tmp_path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(Damaged):
            store.read(member.key)


def test_lost_states_come_back_under_a_cap_that_is_full(tmp_path, small_shards):
    store, samples = FeatureStore(tmp_path), chats(12)
    store.begin({}, 20_000)
    for member in samples:
        store.add(member)
    held = samples[: len(store)]
    zero_second_half(shards_in(tmp_path)[0])
    store.mend(keys_of(samples))
    for member in reversed(samples):
        store.add(member)
    assert_holds(store, held)
    assert store.full and store.size() <= 20_000


@pytest.mark.parametrize(
    "wanted, kept", [(slice(1, 20), range(1, 40)), (slice(38, 40), range(38, 40))], ids=["many", "few"]
)
def test_lost_states_that_cannot_be_captured_again_give_way_to_another_samples(
    tmp_path, small_shards, wanted, kept
):
    filled(tmp_path, samples := chats(40))
    zero_second_half(shards_in(tmp_path)[0])
    assert 0 < len(recaptured(tmp_path, samples[wanted])) < 5
    assert_holds(FeatureStore(tmp_path), [samples[at] for at in kept])


def test_a_copy_that_a_killed_removal_left_is_erased_by_the_next(tmp_path):
    store = filled(tmp_path, samples := chats(3))
    (path,) = shards_in(tmp_path)
    partial_of(path).write_bytes(path.read_bytes())
    store.remove(keys_of(samples[:1]))
    assert not any(copies_in(tmp_path, row) for row in rows_of(samples[:1]) - rows_of(samples[1:]))


def test_removing_the_first_owner_of_a_prefix_writes_less_than_a_shard(tmp_path, small_shards, monkeypatch):
    store, written, write = filled(tmp_path, samples := chats(60)), [], RawFile.write
    monkeypatch.setattr(RawFile, "write", lambda *given: written.append(len(given[2])) or write(*given))
    store.remove(keys_of(samples[:1]))
    assert 0 < sum(written) < 10_000 < store.size() / 10
    assert_holds(FeatureStore(tmp_path), samples[1:])


def test_a_removal_that_is_killed_at_any_write_loses_no_other_sample_and_is_finished(tmp_path, monkeypatch):
    samples, write = [*chats(3), keyed([*chats(1)[0].tokens.tolist(), 1, 2])], RawFile.write
    doomed, kept = [samples[0], samples[3]], samples[1:3]
    for allowed in range(99):
        store, left = filled(folder := tmp_path / str(allowed), samples), iter(range(allowed))
        with monkeypatch.context() as patch:
            patch.setattr(RawFile, "write", lambda *given, left=left: (next(left), write(*given)))
            try:
                store.remove(keys_of(doomed))
                break
            except StopIteration:
                pass
        filled(folder, []).remove(keys_of(doomed))
        assert_holds(FeatureStore(folder), kept)
        assert not any(copies_in(folder, row) for row in rows_of(doomed) - rows_of(kept))
    assert 5 < allowed < 98


@pytest.mark.parametrize("remover", ["lender", "borrower"])
def test_shards_are_shared_by_links_and_a_removal_leaves_the_other_store_alone(
    tmp_path, small_shards, remover
):
    stores = {
        "lender": filled(tmp_path / "lender", samples := chats(12)),
        "borrower": filled(tmp_path / "borrower", []),
    }
    stores["borrower"].borrow(stores["lender"], keys_of(samples))
    assert {path.stat().st_nlink for path in shards_in(tmp_path)} == {2}
    (other,) = stores.keys() - {remover}
    before = snapshot(tmp_path / other)
    stores[remover].remove(keys_of(samples[:1]))
    stores[remover].add(new := keyed([5, 6, 7]))
    assert snapshot(tmp_path / other) == before
    assert [path.stat().st_nlink for path in shards_in(tmp_path / other)].count(1) == 1
    assert_holds(FeatureStore(tmp_path / remover), [*samples[1:], new])
    assert not any(copies_in(tmp_path / remover, row) for row in rows_of(samples[:1]) - rows_of(samples[1:]))


def test_damaged_states_are_not_copied(tmp_path, small_shards, caplog):
    lender, borrower = filled(tmp_path / "lender", samples := chats(12)), FeatureStore(tmp_path / "borrower")
    (last := shards_in(tmp_path)[-1]).unlink()
    borrower.begin(lender.fingerprint, 1e9)
    borrower.borrow(lender, keys_of(samples))
    assert 6 < len(borrower) < 12 and f"{last} is damaged" in caplog.text
    assert_holds(borrower, samples[: len(borrower)])


@pytest.mark.parametrize("name", ["records", "tokens"])
def test_the_newest_samples_of_a_power_cut_are_dropped_with_their_states(tmp_path, name):
    filled(tmp_path, samples := chats(8))
    zero_second_half(tmp_path / name)
    if name == "tokens":
        with pytest.raises(Damaged, match="tokens"):
            FeatureStore(tmp_path).read(samples[-1].key)
    recaptured(tmp_path, samples)
    kept = samples[: len(FeatureStore(tmp_path))]
    assert_holds(FeatureStore(tmp_path), kept)
    assert 3 <= len(kept) <= 4 and not any(
        copies_in(tmp_path, row) for row in rows_of(samples) - rows_of(kept)
    )
    assert_holds(filled(tmp_path, samples), samples)


@pytest.mark.parametrize("name", ["records", "tokens"])
@pytest.mark.parametrize(
    "damage, cause",
    [(os.unlink, "is missing"), (lambda path: os.truncate(path, 64), "do not list")],
    ids=["gone", "cut"],
)
def test_a_store_that_lacks_one_of_its_lists_is_refused_and_left_alone(
    tmp_path, small_shards, name, damage, cause
):
    filled(tmp_path, chats(20))
    damage(tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=cause):
        filled(tmp_path, [])
    assert snapshot(tmp_path) == before


def test_storing_a_turn_reads_a_few_records_however_many_turns_came_before(tmp_path, monkeypatch):
    sessions, store, reads, own = (
        [random_tokens(150, seed) for seed in range(3)],
        filled(tmp_path, []),
        [],
        TokenTree.own,
    )
    monkeypatch.setattr(TokenTree, "own", lambda *given: reads.append(1) or own(*given))
    turns = [keyed(tokens[:end], prompt_length=end - 2) for end in range(5, 150, 3) for tokens in sessions]
    for turn in turns:
        store.add(turn)
    assert len(reads) <= 2 * len(turns)
    assert_holds(store, turns)


def test_the_cap_counts_what_was_stored_before(tmp_path):
    samples = chats(12)
    cap = 2 * filled(tmp_path, samples[:4]).size()
    store = FeatureStore(tmp_path)
    store.begin(store.fingerprint, cap)
    for member in samples[4:]:
        store.add(member)
    on_disk = sum(len(data) for path, data in snapshot(tmp_path).items() if path.name != "manifest.json")
    assert store.full and len(store) > 4 and on_disk == store.size() <= cap


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(InputError, match="format version 3"):
        FeatureStore(tmp_path)


def test_eight_bits_keep_an_outlier_and_the_channels_away_from_it():
    states = torch.randn(50, 192, generator=torch.Generator().manual_seed(0))
    states[:, 5], states[7] = 26_000, 0
    rows = to_eight_bits(states)
    back = rows[:].float()
    assert (back - states)[:, 5].abs().max() < 0.005 * 26_000 and not back[7].any()
    assert (back - states)[:, 32:].norm() < 0.01 * states[:, 32:].norm()
    assert rows.values.nbytes + rows.scales.nbytes < 0.54 * states.bfloat16().nbytes
    assert rows[3:9].equal(rows[:][3:9])


def test_an_eight_bit_store_shares_prefixes_and_keeps_them_for_others(tmp_path, sizes):
    trunk = random_tokens(12, 0)
    first, second = keyed(trunk, prompt_length=4), keyed([*trunk[:9], 1, 2, 3], prompt_length=10)
    store = filled(tmp_path, [first, second], "int8")
    assert store.record(second.key).shared == 9
    store.remove(keys_of([first]))
    read = FeatureStore(tmp_path).read(second.key)
    torch.testing.assert_close(torch.cat(read.aux).double(), torch.cat(second.aux), atol=0.03, rtol=0)
    assert read.final.double().equal(second.final)
