import pytest

from eagle_train.store import keys, raw, shards, table, tree


@pytest.fixture(params=["default sizes", "small sizes"])
def sizes(request, monkeypatch):
    """With the small ones, a few samples pass every threshold."""
    if request.param == "small sizes":
        monkeypatch.setattr(shards, "SHARD_BYTES", 1500)
        monkeypatch.setattr(shards, "CHECKED_BYTES", 200)
        monkeypatch.setattr(shards, "SHARDS_IN_A_FOLDER", 2)
        monkeypatch.setattr(keys, "FEWEST_MERGED", 3)
        monkeypatch.setattr(table, "RECORDS_AT_ONCE", 4)
        monkeypatch.setattr(tree, "LONGEST_CACHED", 3)
        monkeypatch.setattr(raw, "BYTES_AT_ONCE", 70)
