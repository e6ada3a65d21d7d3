"""Fill feature stores with small random samples, and look into their files."""

import torch

from eagle_train.files import digest
from eagle_train.store.features import FeatureStore
from eagle_train.store.keys import as_keys
from tests.support.synthetic import sample


def keyed(tokens, name=None, prompt_length=1):
    return sample(tokens, prompt_length, key=digest(tokens if name is None else name))


def keys_of(samples):
    return as_keys(member.key for member in samples)


def filled(folder, samples, dtype="bfloat16"):
    store = FeatureStore(folder)
    store.begin({"store.dtype": dtype})
    for member in samples:
        store.add(member)
    return store


def assert_holds(store, samples):
    assert set(store) == {member.key for member in samples} and len(store) == len(samples)
    for member in samples:
        read = store.read(member.key)
        assert read.tokens.equal(member.tokens) and read.prompt_length == member.prompt_length
        assert read.aux[0].dtype == torch.bfloat16 and torch.cat(read.aux).double().equal(
            torch.cat(member.aux)
        )
        assert read.final.double().equal(member.final) and read.top_ids.equal(member.top_ids)


def rows_of(samples):
    """The bytes of each distinct row of aux states."""
    rows = (row for member in samples for row in torch.cat(member.aux).bfloat16())
    return {row.view(torch.uint8).numpy().tobytes() for row in rows}


def copies_in(folder, data):
    return sum(path.read_bytes().count(data) for path in folder.rglob("*") if path.is_file())


def zero_second_half(path):
    """As a power cut leaves a file. It is written in place, so hard links have the damage too."""
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
