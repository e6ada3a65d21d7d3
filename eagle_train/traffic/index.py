"""A few numbers for each entry and turn. Folding, selection and splitting work on these, not on text."""

from array import array
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as hash64

from eagle_train.records import Message, constrains
from eagle_train.traffic.entry import Entry, File, Place
from eagle_train.traffic.messages import as_keyed, gist
from eagle_train.traffic.rendered import reply_starts
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import encode

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.intp]
Mask = NDArray[np.bool_]

_ENTRY = np.dtype(
    [(name, np.uint64) for name in ("file", "line", "session", "row_id", "identity", "turns", "traits")]
)
_TURN = np.dtype(
    [(name, np.uint64) for name in ("history", "request", "end", "characters")]
    + [(name, np.uint64) for name in ("wanted", "reply_kept", "time")]
)
_BITS = [1 << bit for bit in range(6)]
REPLIED, TOOLS, THINKING, SAMPLED, CONSTRAINED, SEEN = map(np.uint64, _BITS)
"""The bits of an entry's traits."""
_ROLE_SEEDS = {"system": 1, "user": 2, "tool": 3, "assistant": 4}


def rendered_prompt(entry: Entry, end: int, last: bool) -> str | list[int] | None:
    """The logged prompt of the turn that follows `end` messages."""
    if last or not isinstance(entry.rendered, str):
        return entry.rendered
    earlier = sum(message["role"] == "assistant" for message in entry.messages[:end])
    return entry.rendered[: reply_starts(entry.rendered)[earlier]]


def kept_reply(entry: Entry, end: int, last: bool, keep: bool | str) -> Message | None:
    if not keep or not (keep is True or fnmatchcase(entry.model or "", keep)):
        return None
    if entry.rendered is None and end < len(entry.messages):
        return entry.messages[end]
    return {"role": "assistant", "content": entry.rendered_reply} if last and entry.rendered_reply else None


def _traits(entry: Entry, replied: bool) -> int:
    switches, reply = entry.template_kwargs, entry.messages[-1]
    thinks = switches.get("enable_thinking", switches.get("thinking", "reasoning_content" in reply))
    constrained = bool(entry.options) and any(map(constrains, entry.options.items()))
    traits = replied, entry.tools, thinks, entry.sampling.get("temperature"), constrained, entry.seen
    return sum(compress(_BITS, traits))


@dataclass(frozen=True)
class Index:
    entries: NDArray[np.void]
    """`session` and `row_id` are hashes, or 0. `identity` hashes the last request, without its reply."""
    history: Hashes
    """For each turn, the conversation up to it. Equal in each request that repeats that history."""
    request: Hashes
    """For each turn, all that decides the reply. Equal exactly where the requests' keys are."""
    end: NDArray[np.uint64]
    characters: NDArray[np.uint64]
    wanted: Mask
    reply_kept: Mask
    """For each turn, whether its logged reply is used."""
    time: NDArray[np.uint64]
    entry: Numbers
    """For each turn, its entry."""
    last: Numbers
    """For each entry, its last turn: the request that was logged."""
    files: list[File]

    def place(self, entry: int) -> Place:
        return Place(self.files[self.entries["file"][entry]], int(self.entries["line"][entry]))


class Indexer:
    def __init__(self, keep_replies: bool | str) -> None:
        self._keep = keep_replies
        self._entries, self._turns = array("Q"), array("Q")
        self._files: dict[File, int] = {}

    def add(self, entry: Entry, place: Place) -> None:
        ends = entry.turns()
        while ends and ends[-1] in entry.context_only and not entry.tail:
            ends.pop()
            del entry.messages[ends[-1] + 1 if ends else 0 :]
        messages = entry.messages
        if not ends:
            raise Unusable("no_turn")

        turns: list[int] = []
        excluded = set(entry.context_only)
        # Nested as deeply as in a row that is written, so that too deep a row fails here and is named.
        exact = hash64(encode([[(entry.tools, entry.template_kwargs, entry.sampling)]]))
        history = characters = start = asked = 0
        for end in ends:
            for message in map(as_keyed, messages[start:end]):
                role, content = message["role"], message["content"]
                said = gist(message) if role == "assistant" else content.encode()
                history = hash64(said, history ^ _ROLE_SEEDS[role])
                exact = hash64(
                    said if len(message) == 2 and role != "assistant" else encode(message),
                    exact ^ _ROLE_SEEDS[role],
                )
                characters += len(content)
                asked = asked or (role != "system" and bool(content) and not content.isspace())
            start, last = end, end == ends[-1]
            request = identity = exact
            if entry.rendered is not None:
                as_sent = encode((rendered_prompt(entry, end, last), entry.sampling))
                request = identity = hash64(as_sent)
            if entry.options and (options := entry.options_at(last)):
                request = identity = hash64(encode([[(options, last and entry.tail)]]), request)
            if reply := kept_reply(entry, end, last, self._keep):
                request = hash64(encode(reply), request)
            turns += history, request, end, characters, end not in excluded, bool(reply), entry.time_at(end)
        if not asked:
            raise Unusable("no_turn")
        if "tool_calls" in messages[-1]:
            encode(messages[-1])  # The reply, too, must be shallow enough to write.

        self._turns.extend(turns)
        self._entries.extend(
            (
                self._files.setdefault(place.file, len(self._files)),
                place.line,
                hash64(entry.session.encode()) if entry.session else 0,
                hash64(entry.row_id.encode()) if entry.row_id else 0,
                identity,
                len(ends),
                _traits(entry, start < len(messages)),
            )
        )

    def finish(self) -> Index:
        entries, turns = np.frombuffer(self._entries, _ENTRY), np.frombuffer(self._turns, _TURN)
        counts = entries["turns"].astype(np.intp)
        return Index(
            entries,
            turns["history"],
            turns["request"],
            turns["end"],
            turns["characters"],
            turns["wanted"] > 0,
            turns["reply_kept"] > 0,
            turns["time"],
            np.repeat(np.arange(len(entries)), counts),
            np.cumsum(counts) - 1,
            list(self._files),
        )
