"""Pass each row of each file to the reader of its format, and spool what comes back."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Any

from eagle_train.errors import InputError
from eagle_train.progress import SECONDS_BETWEEN_LINES, log
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic.containers import read_rows
from eagle_train.traffic.containers.paths import expand
from eagle_train.traffic.entry import Entry, File, Place, Row
from eagle_train.traffic.formats import READERS
from eagle_train.traffic.formats.base import ROW_FAULTS, Reader, reason_for
from eagle_train.traffic.formats.mapped import Mapped
from eagle_train.traffic.index import Index, Indexer
from eagle_train.traffic.messages import pair_calls
from eagle_train.traffic.parameters import read_sampling
from eagle_train.traffic.redact import redact
from eagle_train.traffic.skips import PLACES_KEPT, Skips, Unusable
from eagle_train.traffic.spool import Shelf, Spool
from eagle_train.traffic.values import field_name, with_field_names


class Reading:
    def __init__(self, spool: Spool, settings: TrafficSettings, as_sent: bool = False) -> None:
        self.spool, self._as_sent = spool, as_sent
        self.skips = Skips()
        self.formats: Counter[str] = Counter()
        self.files = 0
        self._next_report = time.monotonic() + SECONDS_BETWEEN_LINES
        self._redact = settings.redact
        self._indexer = Indexer(settings.keep_replies)
        self._shelves = ExitStack()
        self._readers = [Mapped(self, settings.fields), *(reader(self) for reader in READERS)]
        self._reader_for = lru_cache(maxsize=4096)(self._detect)

    def add(self, entry: Entry, place: Place, format_name: str) -> None:
        pair_calls(entry.messages)
        if entry.served and not self._as_sent:
            entry.sampling = read_sampling(entry.sampling | read_sampling(entry.served))
        entry.served = None
        if self._redact:
            redact(entry)
        self._indexer.add(entry, place)
        self.spool.append(entry)
        self.formats[format_name] += 1
        if time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + SECONDS_BETWEEN_LINES
            count = f"{self.formats.total():,}"
            log.info("Reading traffic: %s requests, at %s:%d", count, place.file.name, place.line)

    def skip(self, reason: str, place: Place) -> None:
        self.skips.add(reason, place)

    def shelf(self) -> Shelf:
        return self._shelves.enter_context(closing(Shelf()))

    def _detect(self, names: Sequence[str]) -> Reader | None:
        fields = frozenset(map(field_name, names))
        return next((reader for reader in self._readers if reader.claims(fields)), None)

    def _row(self, row: Row, place: Place) -> None:
        if reader := self._reader_for(tuple(row)):
            reader.read(with_field_names(row), place)
            return
        # An export or a page of an API's results, such as {"data": [...], "meta": {...}}.
        lists = [value for value in row.values() if isinstance(value, list) and value]
        if len(lists) != 1 or not isinstance(lists[0][0], dict) or not self._detect(list(lists[0][0])):
            raise Unusable("unknown_format")
        self._value(lists[0], place)

    def _value(self, value: Any, place: Place) -> None:
        try:
            if isinstance(value, dict):
                self._row(value, place)
            elif isinstance(value, Unusable):
                self.skip(value.reason, place)
            elif not isinstance(value, list):
                self.skip("unknown_format", place)
            elif (
                value and isinstance(value[0], dict) and {"role", "from"} & with_field_names(value[0]).keys()
            ):
                self._row({"messages": value}, place)
            else:
                for element in value:
                    self._value(element, place)
        except ROW_FAULTS as fault:
            self.skip(reason_for(fault), place)

    def _file(self, file: File) -> None:
        """Lines of plain text are a server's chatter in a server's log, and faults anywhere else."""
        strays: list[int] = []
        stray_count = 0
        is_log = False
        for line, value in read_rows(file, lambda names: self._detect(names) is not None):
            if not isinstance(value, str):
                self._value(value, Place(file, line))
            elif any(
                reader.read_line(value, Place(file, line)) for reader in self._readers if reader.reads_lines
            ):
                is_log = True
            else:
                stray_count += 1
                if len(strays) < PLACES_KEPT:
                    strays.append(line)
        for stray in range(0 if is_log else stray_count):
            self.skip("malformed", Place(file, strays[min(stray, len(strays) - 1)]))

    def read(self, paths: Sequence[str]) -> Index:
        with self._shelves:
            for file in expand(paths):
                self.files += 1
                try:
                    self._file(file)
                except InputError:
                    if file.name == file.source:
                        raise
                    self.skip("unreadable_file", Place(file, 1))
                for reader in self._readers:
                    reader.end_file()
            for reader in self._readers:
                reader.end()
        self.spool.seal()
        return self._indexer.finish()
