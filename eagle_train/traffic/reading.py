"""Pass each row of each file to the reader of its format, and spool what comes back."""

import os
import re
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.progress import SECONDS_BETWEEN_LINES, log
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic.containers import IS_LOG, read_rows
from eagle_train.traffic.containers.envelopes import CALL, frame_rows, logged_value, page_rows, without_loguru
from eagle_train.traffic.containers.json_text import PADDING, line_values
from eagle_train.traffic.containers.paths import expand, is_read
from eagle_train.traffic.entry import Entry, File, Place, Row
from eagle_train.traffic.formats import READERS
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.formats.mapped import Mapped
from eagle_train.traffic.index import Index, Indexer
from eagle_train.traffic.messages import pair_calls
from eagle_train.traffic.parameters import read_sampling
from eagle_train.traffic.redact import redact
from eagle_train.traffic.skips import ROW_FAULTS, Skips, Unusable, reason_for
from eagle_train.traffic.spool import Shelf, Spool
from eagle_train.traffic.times import dated, dated_line
from eagle_train.traffic.values import field_name, with_field_names

_SPEAKERS = {"role", "from", "lc"}
_OBJECT = re.compile(r"""\{["']""")
_ENGINE = re.compile(r"\((?:APIServer|EngineCore|Worker)|\d\d \[[\w/.]+\.py:\d+\] |obj=")
"""vLLM and SGLang print JSON that is no request, and requests that their readers take from other lines."""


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
        self._choosy = [reader for reader in self._readers if type(reader).wants is not Reader.wants]
        self._line_readers = [reader for reader in self._readers if reader.reads_lines]
        self._strays, self._is_log = Skips(), False
        """The file's lines of plain text: chatter if it turns out to be a program's log, and else faults."""
        self._written = 0.0
        self._reader_for = lru_cache(maxsize=4096)(self._detect)

    def add(self, entry: Entry, place: Place, format_name: str) -> None:
        pair_calls(entry.messages)
        entry.time = entry.time or place.time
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

    def _is_row(self, names: Sequence[str]) -> bool:
        """Of a format, or of a log that was exported with a time and a message for each line."""
        is_log = "message" in map(field_name, names) and any("time" in name.lower() for name in names)
        return is_log or self._detect(names) is not None

    def _row(self, logged: Row, place: Place) -> None:
        place, logged = dated(place, logged), without_loguru(logged)
        if (rows := frame_rows(logged)) is None:
            row = with_field_names(logged)
            wanting = (reader for reader in self._choosy if reader.wants(row))
            if reader := next(wanting, None) or self._reader_for(tuple(logged)):
                reader.read(row, place)
                return
            rows = page_rows(logged, lambda names: self._is_row(names) or "message" in names)
        if rows is not None:
            for each in rows:
                self._value(each, place)
            return
        inner = logged_value(row)
        if not inner or CALL.search(repr([value for value in row.values() if value is not inner])):
            raise Unusable("unknown_format")
        self.take(inner, place)

    def take(self, value: Any, place: Place) -> None:
        """What a logger's record holds."""
        count = self.formats.total()
        for line in value.split("\n") if isinstance(value, str) and value[:1] != "{" else [value]:
            for each in line_values(line.strip(PADDING)) if isinstance(line, str) else [line]:
                self._value(each, place, "unknown_format")
        self._is_log |= self.formats.total() > count

    def _line(self, line: str, place: Place, reason: str) -> None:
        place = dated_line(place, line, self._written)
        if any(reader.read_line(line, place) for reader in self._line_readers):
            self._is_log = True
        elif line.endswith("}") and line.count("}") > line.count("{") and '":' in line:  # A row's end.
            self.skip(reason, place)
        elif not CALL.search(line) or _ENGINE.search(line, 0, 300):
            self._strays.add(reason, place)
        elif start := _OBJECT.search(line):
            self.take(next(line_values(line[start.start() :])), place)
        else:
            self.skip(reason, place)

    def _value(self, value: Any, place: Place, stray: str = "malformed") -> None:
        try:
            if isinstance(value, dict):
                self._row(value, place)
            elif isinstance(value, str):
                self._line(value, place, stray)
            elif isinstance(value, Unusable):
                self.skip(value.reason, place)
            elif not isinstance(value, list) or (value and not isinstance(value[0], dict | list)):
                self.skip("unknown_format", place)
            elif value and isinstance(value[0], dict) and _SPEAKERS & with_field_names(value[0]).keys():
                self._row({"messages": value}, place)
            else:
                for element in value:
                    self._value(Unusable("unknown_format") if isinstance(element, str) else element, place)
        except ROW_FAULTS as fault:
            self.skip(reason_for(fault), place)

    def _file(self, file: File) -> None:
        self._strays, self._is_log = Skips(), False
        path, wrapped = Path(file.name).expanduser(), array("I")
        self._written = path.stat().st_mtime if os.path.isfile(path) else time.time()  # noqa: PTH113 (it never raises)
        for line, value in read_rows(file, self._is_row, wrapped):
            if value is IS_LOG:
                self._is_log = True
            else:
                self._value(value, Place(file, line, wrapped[line - 1] if 0 < line <= len(wrapped) else 0))
        if not self._is_log:
            self.skips.extend(self._strays)

    def read(self, paths: Sequence[str]) -> Index:
        with self._shelves:
            for file in expand(paths):
                if not is_read(file):
                    self.skip("other_file", Place(file, 1))
                    continue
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
