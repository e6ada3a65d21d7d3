"""What every format is read into."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eagle_train.records import Message

JsonObject = dict[str, Any]
Row = JsonObject
"""One record of a file: a line of JSONL, an element of a JSON list, or a row of a table."""


class File(NamedTuple):
    name: str
    source: str
    """The traffic argument that led to it."""
    in_folder: bool = False
    """It was found in a folder, not named or matched by a glob."""


class Place(NamedTuple):
    file: File
    line: int
    """The line on which a row starts, or its number in a Parquet file or a Hub dataset."""
    time: int = 0
    """When it was logged, as in `times`."""


@dataclass(slots=True)
class Entry:
    """One logged request with its history, and its reply as the last message where the log has one."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    session: str | None = None
    """Entries that share it are one conversation."""
    row_id: str | None = None
    """A row's own id. It names a conversation, but joins none: two data sets may both count from 1."""
    model: str | None = None
    context_only: tuple[int, ...] = ()
    """The positions of assistant messages that are history, but not turns to learn."""
    rendered: str | list[int] | None = None
    """The prompt as logged after templating. `messages` is then only our reading of it, to fold by."""
    rendered_reply: str | None = None
    """The text that followed `rendered`, or `tail`."""
    tail: Message | None = None
    """An assistant's message with which the request itself ended, after `messages`."""
    options: JsonObject = field(default_factory=dict)
    """The logged request's constraints, and how its prompt was finished, under vLLM's names."""
    seen: int | list[int] | None = None
    """The ids of its prompt, or their count, as the server gave them."""
    served: JsonObject | None = None
    """The sampling that the engine logged beside the request, with its own defaults filled in."""
    time: int = 0
    """When the request was logged."""
    turn_times: dict[int, int] | None = None
    """For the turns that have a time of their own, by the number of messages before them."""

    def time_at(self, end: int) -> int:
        return self.turn_times.get(end, self.time) if self.turn_times else self.time

    def turns(self) -> list[int]:
        """For each point at which the assistant is due to speak, the number of messages before it."""
        ends = []
        asked = due = False
        for position, message in enumerate(self.messages):
            role = message["role"]
            if role == "assistant":
                if due:
                    ends.append(position)
                due = False
            else:
                due = asked = asked or role not in ("system", "developer")
        if due or self.tail:
            ends.append(len(self.messages))
        return ends

    def options_at(self, last: bool) -> JsonObject:
        """A turn that is only history was not asked under the logged request's constraints."""
        return self.options if last else {name: True for name in self.options if name == "add_special_tokens"}
