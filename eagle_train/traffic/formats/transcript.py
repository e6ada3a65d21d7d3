"""An agent's history, built up from a log of events."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry, Place
from eagle_train.traffic.formats.base import Reader
from eagle_train.traffic.messages import positions
from eagle_train.traffic.skips import ROW_FAULTS, reason_for

_LOCAL = re.compile(
    r"\s*(?:<(?:local-command-\w+|command-(?:name|message)|bash-(?:input|stdout|stderr)|user_shell_command"
    r"|environment_context|user_instructions|turn_aborted)>|Caveat: The messages below|\[Request interrupted by)"
)


def is_local(message: Message) -> bool:
    """What an agent notes by itself, as of a command that it ran. The model sees it only if a prompt follows."""
    return message["role"] == "user" and bool(_LOCAL.match(message["content"]))


class _Fault(NamedTuple):
    usable: int
    """How many messages came before it."""
    reason: str
    place: Place


class Transcript:
    def __init__(self, reader: Reader, settings: Entry) -> None:
        self._reader = reader
        self.settings = settings
        self.messages: list[Message] = []
        self._carried = 0
        self._times: dict[int, int] = {}
        """When the event that added each message was logged."""
        self._place: Place | None = None
        self._fault: _Fault | None = None

    @property
    def is_whole(self) -> bool:
        return self._fault is None

    @contextmanager
    def event(self, place: Place) -> Iterator[None]:
        """Add messages within. One that cannot be used, such as a screenshot, ends the thread before it."""
        self._place, length = self._place or place, len(self.messages)
        try:
            yield
        except ROW_FAULTS as fault:
            self._fault = self._fault or _Fault(length, reason_for(fault), place)
            self.messages.append({"role": "user", "content": ""})  # So that the turns after it are counted.
        self._place = self._place or place  # The event may have restarted the thread.
        if place.time:
            self._times |= dict.fromkeys(range(length, len(self.messages)), place.time)

    def emit(self) -> None:
        fault = self._fault
        while len(self.messages) > (fault.usable if fault else 0) and is_local(self.messages[-1]):
            self.messages.pop()
        if fault:
            for _ in [end for end in Entry(self.messages).turns() if end > fault.usable] or [0]:
                self._reader.sink.skip(fault.reason, fault.place)
        messages = self.messages[: fault.usable if fault else None]
        carried = positions(messages[: self._carried], "assistant")
        entry = replace(self.settings, messages=messages, context_only=carried)
        entry.time = self._times.get(len(messages) - 1, 0)
        entry.turn_times = {end: self._times[end] for end in entry.turns() if end in self._times}
        is_due = any(end >= self._carried for end in entry.turns())
        if self._place and (is_due or positions(messages[self._carried :], "assistant")):
            with self._reader.blaming(self._place):
                self._reader.emit(entry, self._place)

    def restart(self, history: Sequence[Message] = ()) -> None:
        """Emit the thread so far and begin another from a rewritten `history`, as when the history is compacted."""
        self.emit()
        self.messages, self._carried = list(history), len(history)
        self._place, self._fault, self._times = None, None, {}

    def carry(self) -> None:
        """Mark the messages so far as rewritten history, whose turns were never asked in that form."""
        self._carried = len(self.messages)

    def rewind(self, length: int) -> None:
        del self.messages[length:]
        self._carried = min(self._carried, length)
        if self._fault and self._fault.usable >= length:
            self._fault = None
