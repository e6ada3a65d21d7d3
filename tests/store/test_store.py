import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from eagle_train.errors import InputError
from eagle_train.records import Sample, TopLogprobs
from eagle_train.store import features
from eagle_train.store.eight_bit import to_eight_bits
from eagle_train.store.features import FeatureStore
from eagle_train.store.journal import Journal
from tests.support.synthetic import random_tokens, sample


def filled(folder, samples):
    store = FeatureStore(folder)
    store.begin({"made": "by hand"})
    for member in samples:
        store.add(member)
    return store


def stored_rows(folder):
    tensors = (item for path in folder.glob("*.safetensors") for item in load_file(path).items())
    return sum(len(value) for name, value in tensors if name.endswith(".aux"))


def assert_holds(store, samples):
    assert set(store.records) == {member.key for member in samples}
    for member in samples:
        read = store.read(member.key)
        assert read.tokens.equal(member.tokens) and read.prompt_length == member.prompt_length
        assert read.aux[0].dtype == torch.bfloat16 and torch.cat(read.aux).double().equal(
            torch.cat(member.aux)
        )
        assert read.final.double().equal(member.final) and read.top_ids.equal(member.top_ids)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=7), st.booleans()), min_size=1, max_size=9
    ),
    st.booleans(),
)
def test_prefixes_are_stored_once_and_outlive_those_that_are_removed(tmp_path_factory, rows, merge):
    folder = tmp_path_factory.mktemp("store")
    samples = [sample(tokens, 1, key=str(at)) for at, (tokens, _) in enumerate(rows)]
    store = filled(folder, samples)
    if merge:
        store.merge()
    assert_holds(FeatureStore(folder), samples)
    assert stored_rows(folder) == len(
        {tuple(tokens[:end]) for tokens, _ in rows for end in range(1, len(tokens))}
    )

    store.remove({str(at) for at, (_, removed) in enumerate(rows) if removed})
    kept = [member for member, (_, removed) in zip(samples, rows, strict=True) if not removed]
    assert_holds(store, kept)
    assert_holds(FeatureStore(folder), kept)
    names = {name.partition(".")[0] for path in folder.glob("*.safetensors") for name in load_file(path)}
    assert names == {member.key for member in kept}


def test_small_files_become_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "SHARD_BYTES", 20_000)
    samples = [sample(random_tokens(20, seed), 5, key=str(seed)) for seed in range(30)]
    filled(tmp_path, samples).merge()
    assert 2 <= len(list(tmp_path.glob("shard-*"))) <= 5 and not list(tmp_path.glob("loose-*"))
    assert_holds(FeatureStore(tmp_path), samples)


def test_a_damaged_file_loses_only_what_depends_on_it(tmp_path, caplog):
    trunk = random_tokens(10, 0)
    parent, child, other = (
        sample(tokens, 2, key=key)
        for key, tokens in {"p": trunk, "c": [*trunk, 1, 2], "o": [39, 38, 37]}.items()
    )
    filled(tmp_path, [parent])
    (path,) = tmp_path.glob("*.safetensors")
    filled(tmp_path, [child, other])
    path.write_bytes(path.read_bytes()[:-9])
    assert_holds(FeatureStore(tmp_path), [other])
    assert "damaged" in caplog.text
    filled(tmp_path, [child, parent])
    assert_holds(FeatureStore(tmp_path), [parent, child, other])


def test_removing_erases_a_damaged_file_that_may_hold_the_sample(tmp_path):
    filled(tmp_path, [sample([1, 2, 3], 1, key="gone")])
    (damaged,) = tmp_path.glob("*.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    kept = sample([4, 5, 6], 1, key="kept")
    filled(tmp_path, [kept]).remove({"gone"})
    assert not damaged.exists()
    assert_holds(FeatureStore(tmp_path), [kept])


def test_the_cap_counts_what_was_stored_before(tmp_path):
    samples = [sample(random_tokens(20, seed), 5, key=str(seed)) for seed in range(12)]
    cap = 2 * filled(tmp_path, samples[:4]).size()
    store = FeatureStore(tmp_path)
    store.begin(store.fingerprint, cap)
    for member in samples[4:]:
        store.add(member)
    assert store.full and len(store) > 4 and store.size() <= cap


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        FeatureStore(tmp_path)


def test_the_journal_survives_a_cut_line(tmp_path):
    path = tmp_path / "replies.jsonl"
    first, second = Sample("a", [1, 2], [3], True, TopLogprobs([[3]], [[-0.5]])), Sample("b", [4], [5, 6])
    journal = Journal(path)
    journal.add(first)
    journal.add(second)
    path.write_bytes(path.read_bytes()[:-7])
    journal = Journal(path)
    assert "a" in journal and "b" not in journal
    journal.add(second)
    assert [Journal(path).read(key) for key in "ab"] == [first, second] == [journal.read(key) for key in "ab"]


def test_the_journal_counts_each_reply_and_knows_which_were_cut(tmp_path):
    journal = Journal(tmp_path / "replies.jsonl")
    journal.add(Sample("a", [1, 2], [3], cut=True))
    journal.add(Sample("b", [4], [5, 6, 7]))
    for opened in (journal, Journal(journal.path)):
        counts = {key: (r.prompt_tokens, r.reply_tokens, r.cut) for key, r in opened.entries.items()}
        assert counts == {"a": (2, 1, True), "b": (1, 3, False)}


def test_eight_bits_keep_an_outlier_and_the_channels_away_from_it():
    states = torch.randn(50, 192, generator=torch.Generator().manual_seed(0))
    states[:, 5], states[7] = 26_000, 0
    rows = to_eight_bits(states)
    back = rows[:].float()
    assert (back - states)[:, 5].abs().max() < 0.005 * 26_000 and not back[7].any()
    assert (back - states)[:, 32:].norm() < 0.01 * states[:, 32:].norm()
    assert rows.values.nbytes + rows.scales.nbytes < 0.54 * states.bfloat16().nbytes
    assert rows[3:9].equal(rows[:][3:9])


def test_an_eight_bit_store_shares_prefixes_and_opens_again(tmp_path):
    trunk = random_tokens(12, 0)
    samples = [sample(trunk, 4, key="a"), sample([*trunk[:9], 1, 2, 3], 10, key="b")]
    store = FeatureStore(tmp_path)
    store.begin({"store.dtype": "int8"})
    for member in samples:
        store.add(member)
    assert stored_rows(tmp_path) == 11 + 2
    for member in samples:
        read = FeatureStore(tmp_path).read(member.key)
        torch.testing.assert_close(
            torch.cat(read.aux_rows(0, 99)).double(), torch.cat(member.aux), atol=0.03, rtol=0
        )
        assert read.final.double().equal(member.final)
