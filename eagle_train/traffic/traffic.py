"""Open traffic: read it once, then stream its requests from a temporary spool."""

import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from eagle_train.errors import EagleTrainError, InputError, first_line
from eagle_train.files import digest
from eagle_train.progress import log, waiting
from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.records import PROMPT_SWITCHES, Request, Sampling
from eagle_train.traffic.arrays import copies
from eagle_train.traffic.entry import Entry, Row
from eagle_train.traffic.fold import fold
from eagle_train.traffic.index import SEEN, Index, kept_reply, rendered_prompt
from eagle_train.traffic.messages import as_keyed
from eagle_train.traffic.period import within
from eagle_train.traffic.reading import Reading
from eagle_train.traffic.redact import redact_text
from eagle_train.traffic.rows import to_row
from eagle_train.traffic.select import file_weights, select
from eagle_train.traffic.skips import locate
from eagle_train.traffic.split import SPLITS, UNUSED, draws
from eagle_train.traffic.spool import Spool
from eagle_train.traffic.summary import summarise
from eagle_train.traffic.unseen import Memory, Unseen, select_unseen

_ID = re.compile(r"[\w.:/~=+#|-]{1,160}", re.ASCII)
"""Ids appear in messages and reports, so one that could be text or an address is replaced by its digest."""


class Traffic:
    """Traffic that has been read, folded and selected. `summary` holds none of its text."""

    def __init__(self, reading: Reading, index: Index, settings: TrafficSettings, *, hold_out: bool) -> None:
        self._spool, self._index, self._settings = reading.spool, index, settings
        self._weights = file_weights(index.files, settings.weights)
        self._folded = folded = fold(index, self._weights[index.entries["file"]])
        for entry in np.flatnonzero(folded.thread < 0):
            reading.skips.add("duplicate", index.place(int(entry)))
        self._selection = select(index, folded, settings, hold_out=hold_out)
        session, row_id = index.entries["session"][folded.lead], index.entries["row_id"][folded.lead]
        self._shares_id = (session == 0) & (copies(np.where(session > 0, session, row_id)) > 1)
        used = int(np.count_nonzero(folded.thread >= 0))
        self.summary: dict[str, Any] = {
            **summarise(index, folded, self._selection),
            "files": reading.files,
            "rows": {"found": used + reading.skips.counts.total(), "used": used},
            "formats": dict(reading.formats.most_common()),
            "skipped": dict(reading.skips.counts.most_common()),
            "skipped_rows": reading.skips.details(),
        }

    def _name(self, conversation: int, entry: Entry) -> str:
        given, identity = entry.session or entry.row_id, f"{self._folded.identity[conversation]:016x}"
        if given is None:
            return identity
        if not _ID.fullmatch(given) or (self._settings.redact and redact_text(given) != given):
            given = digest(given)[:16]
        return f"{given}~{identity}" if self._shares_id[conversation] else given

    def _requests(self, number: int, turns: list[int], **fields: Any) -> Iterator[Request]:
        entry, index = self._spool[number], self._index
        stop = entry.sampling.get("stop")
        sampling = Sampling(**{**entry.sampling, "stop": tuple(stop) if stop else None})
        file = int(index.entries["file"][number])
        fields |= {
            "sampling": sampling,
            "model": entry.model,
            "source": index.files[file].source,
            "weight": float(self._weights[file]),
        }
        # Each message is digested once, however many turns it precedes.
        digests = [digest(as_keyed(message)) for message in entry.messages[: index.end[turns[-1]]]]
        template = digest([entry.tools, entry.template_kwargs])
        for turn in turns:
            end, last = int(index.end[turn]), bool(turn == index.last[number])
            reply = kept_reply(entry, end, last, self._settings.keep_replies)
            options, tail = entry.options_at(last), [entry.tail] if last and entry.tail else []
            switches = {name: value for name, value in options.items() if name in PROMPT_SWITCHES}
            form: dict[str, Any] = {
                "constraints": {name: value for name, value in options.items() if name not in switches},
                "logged_prompt": entry.seen if last else None,
            }
            if entry.rendered is None:
                prompt: Any = [template, digests[:end] + list(map(digest, tail))]
                form |= {"messages": entry.messages[:end] + tail, "tools": entry.tools}
                switches = entry.template_kwargs | switches
            else:
                prompt = form["rendered"] = rendered_prompt(entry, end, last)
            key = digest([prompt, entry.sampling, reply, *filter(None, [options])])
            yield Request(
                key,
                logged_reply=reply,
                template_kwargs=switches,
                time=index.time.item(turn),
                **(fields | form),
            )

    def keep_unseen(self, memory: Memory, earliest: float = 0) -> Unseen:
        """Select anew, among what `memory` lacks and is not known to be from before `earliest`."""
        index, folded = self._index, self._folded
        keys = np.fromiter(
            (
                int.from_bytes(bytes.fromhex(request.key)[:8], "little")
                for number, turns in groupby(map(int, folded.turns), index.entry.item)
                for request in self._requests(number, list(turns), conversation="")
            ),
            np.uint64,
        )
        # A row's own id joins nothing: each day's file may count from 1.
        sessions, named = (
            np.full(len(folded.lead), UNUSED),
            np.flatnonzero(index.entries["session"][folded.lead]),
        )
        sessions[named] = memory.of_sessions(
            [self._name(at, self._spool[folded.lead[at]]) for at in map(int, named)]
        )
        (seen, known), times, draw = memory.of_requests(keys), index.time[folded.turns], draws(index, folded)
        seen |= (times > 0) & (times < earliest)
        pinned = np.maximum(sessions, memory.of_openings(draw))
        self._selection = chosen = select_unseen(index, folded, self._settings, seen, known, pinned, draw)
        if len(chosen.turns):
            self.summary |= summarise(index, folded, chosen)
        return Unseen(keys, draw[chosen.split != UNUSED], chosen.split[chosen.split != UNUSED])

    def with_logged_prompts(self) -> Iterator[Request]:
        """The requests whose prompt's ids or count are in the log, in a random order."""
        index, turns = self._index, self._selection.turns
        entries = index.entry[turns]
        turns = turns[(index.entries["traits"][entries] & SEEN > 0) & (index.last[entries] == turns)]
        for turn in map(int, turns[np.argsort(index.request[turns])]):
            yield from self._requests(index.entry.item(turn), [turn], conversation="")

    def requests(self) -> Iterator[Request]:
        """Each request once, in the same order at every call, with a conversation's turns together."""
        turns, entry_of = map(int, self._selection.turns), self._index.entry.item
        for conversation, its_turns in groupby(
            turns, lambda turn: self._folded.conversation.item(entry_of(turn))
        ):
            name = self._name(conversation, self._spool[self._folded.lead[conversation]])
            split = SPLITS[self._selection.split[conversation]]
            for number, run in groupby(its_turns, entry_of):
                yield from self._requests(number, list(run), conversation=name, split=split)

    def _in_period(self, number: int) -> Entry:
        """With its other turns as mere history."""
        entry, index = self._spool[number], self._index
        if not (self._settings.since or self._settings.until):
            return entry
        turns = slice(index.last[number] + 1 - int(index.entries["turns"][number]), index.last[number] + 1)
        ends, wanted = index.end[turns], index.wanted[turns]
        messages = entry.messages[: None if wanted[-1] else int(ends[wanted][-1]) + 1]
        return replace(entry, messages=messages, context_only=tuple(ends[~wanted].tolist()))

    def rows(self) -> Iterator[Row]:
        """The chosen conversations, whole, as OpenAI chat rows: one for each thread."""
        folded, index = self._folded, self._index
        asks = np.bincount(index.entry[index.wanted], minlength=len(folded.thread)) > 0
        entries = np.flatnonzero(
            asks & (folded.thread >= 0) & (self._selection.split[folded.conversation] != UNUSED)
        )
        length = index.end[index.last[entries]]
        entries = entries[np.lexsort((length, folded.thread[entries], folded.conversation[entries]))]
        threads = np.bincount(folded.conversation[np.unique(folded.thread[entries])])
        for thread, members in groupby(map(int, entries), folded.thread.item):
            *earlier, last = map(self._in_period, sorted(members, key=lambda member: member == thread))
            conversation = folded.conversation.item(thread)
            lead = folded.lead.item(conversation)
            name = self._name(conversation, last if lead == thread and asks[thread] else self._spool[lead])
            yield to_row(name, last, earlier, branched=threads[conversation] > 1)


def _nothing_usable(paths: Sequence[str], details: dict[str, dict[str, Any]]) -> InputError:
    cause = f"No usable conversation in {', '.join(paths[:3])}{' and others' if paths[3:] else ''}"
    if not details:
        return InputError(
            f"{cause}: it holds no requests", "Pass a log of requests, such as OpenAI chat JSONL."
        )
    commonest = next(iter(details.values()))
    return InputError(f"{cause}. {locate(commonest, 1)}: {commonest['cause']}", commonest["fix"])


@contextmanager
def open_traffic(
    paths: Sequence[str],
    settings: TrafficSettings,
    *,
    hold_out: bool,
    as_sent: bool = False,
    now: float | None = None,
) -> Iterator[Traffic]:
    """Read files, folders, globs, `-` for standard input, and `hf:OWNER/NAME` for Hub datasets.

    With `hold_out`, some conversations go to the validation and test splits. With `as_sent`, a request whose body is
    logged has only the sampling that the body gives, not the engine's. An age in `since` or `until` counts back from `now`.
    """
    if not paths:
        raise InputError("No traffic was given", "Pass a log file or a folder with --traffic.")
    with closing(Spool()) as spool:
        reading = Reading(spool, settings, as_sent)
        try:
            with waiting(lambda: f"the traffic to be read, at file {reading.files:,}"):
                index = reading.read(paths)
        except (OSError, sqlite3.OperationalError) as error:
            raise EagleTrainError(
                f"Cannot keep a working copy of the traffic in {tempfile.gettempdir()}: {first_line(error)}",
                "Point TMPDIR at a disk with room for the traffic, uncompressed.",
            ) from None
        if not len(index.entries):
            raise _nothing_usable(paths, reading.skips.details())
        traffic = Traffic(reading, within(index, settings, now or time.time()), settings, hold_out=hold_out)
        for detail in traffic.summary["skipped_rows"].values():
            rows = f"{detail['count']:,} row{'s' * (detail['count'] > 1)}"
            log.warning("Skipped %s (%s): %s. %s", rows, locate(detail, 3), detail["cause"], detail["fix"])
        yield traffic
