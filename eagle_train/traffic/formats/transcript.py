"""An agent's history, built up from a log of events."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, Place
from eagle_train.traffic.formats.base import ROW_FAULTS, Reader, reason_for
from eagle_train.traffic.messages import positions


class Transcript:
    def __init__(self, reader: Reader, settings: Entry) -> None:
        self._reader = reader
        self.settings = settings
        self.messages: list[Message] = []
        self._carried = 0
        self._place: Place | None = None
        self._usable: int | None = None

    @contextmanager
    def event(self, place: Place) -> Iterator[None]:
        """Add messages within. One that cannot be used, such as a screenshot, ends the thread before it."""
        self._place = self._place or place
        length = len(self.messages)
        try:
            yield
        except ROW_FAULTS as fault:
            if self._usable is None:
                self._reader.sink.skip(reason_for(fault), place)
                self._usable = length

    def emit(self) -> None:
        messages = self.messages[: self._usable]
        carried = positions(messages[: self._carried], "assistant")
        entry = replace(self.settings, messages=messages, context_only=carried)
        if self._place and any(end >= self._carried for end in entry.turns()):
            with self._reader.blaming(self._place):
                self._reader.emit(entry, self._place)

    def restart(self) -> None:
        """Emit the thread so far and begin another, as when the history is compacted."""
        self.emit()
        self.messages, self._carried = [], 0
        self._place = self._usable = None

    def carry(self) -> None:
        """Mark the messages so far as rewritten history, whose turns were never asked in that form."""
        self._carried = len(self.messages)

    def rewind(self, length: int) -> None:
        del self.messages[length:]
        self._carried = min(self._carried, length)
        if self._usable is not None and self._usable >= length:
            self._usable = None
