"""Which stored sample holds the aux states of which prefix."""

from collections.abc import Collection, Iterator

from eagle_train.store.shards import Record


class PrefixTree:
    """Each sample branches off its parent at the first token that the two do not share."""

    def __init__(self) -> None:
        self._by_content: dict[str, Record] = {}
        self._branches: dict[tuple[str | None, int, int], Record] = {}

    def add(self, record: Record) -> None:
        first = self._by_content.setdefault(record.content, record) is record
        if first and record.shared < record.length - 1:
            self._branches.setdefault((record.parent, record.shared, record.branch), record)

    def child(self, parent: str | None, shared: int, token: int) -> Record | None:
        """The sample that goes on with `token` after the first `shared` tokens of `parent`."""
        return self._branches.get((parent, shared, token))

    def lineage(self, record: Record) -> Iterator[Record]:
        """A sample, its parent, and so on to the one that holds the first token's states."""
        yield record
        while record.parent is not None:
            record = self._by_content[record.parent]
            yield record

    def remove(self, keys: Collection[str]) -> None:
        """Offer no more prefixes from these samples, or from their descendants."""
        self._by_content = {
            content: record for content, record in self._by_content.items() if record.key not in keys
        }
        self._branches = {
            place: record
            for place, record in self._branches.items()
            if record.key not in keys and self._rooted(record)
        }

    def _rooted(self, record: Record | None) -> bool:
        while record is not None and record.parent is not None:
            record = self._by_content.get(record.parent)
        return record is not None
