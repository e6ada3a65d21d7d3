"""The reply journal: one JSON line for each reply, appended as it arrives."""

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle_train.files import atomic, check_version
from eagle_train.progress import log
from eagle_train.records import Sample, TopLogprobs

JOURNAL_VERSION = 1


@dataclass(frozen=True)
class IndexedReply:
    """Where a reply's line starts in the journal, and its counts."""

    offset: int
    prompt_tokens: int
    reply_tokens: int
    cut: bool
    unconstrained: bool


def _indexed(offset: int, sample: Sample) -> IndexedReply:
    return IndexedReply(offset, len(sample.prompt), len(sample.reply), sample.cut, sample.unconstrained)


def _encode(sample: Sample) -> bytes:
    row: dict[str, Any] = {"version": JOURNAL_VERSION, "key": sample.key}
    row |= {"prompt": sample.prompt, "reply": sample.reply, "cut": sample.cut}
    if sample.unconstrained:
        row["unconstrained"] = True
    if sample.top:
        row |= {"top_ids": sample.top.ids, "top_logprobs": sample.top.logprobs}
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


class Journal:
    """Token ids stay on disk; only their place and counts are held."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = self._index()

    def _index(self) -> dict[str, IndexedReply]:
        return {sample.key: _indexed(offset, sample) for offset, sample in self._scan()}

    def _decode(self, line: bytes) -> Sample:
        row = json.loads(line)
        check_version(self.path, row["version"], JOURNAL_VERSION)
        top = TopLogprobs(row["top_ids"], row["top_logprobs"]) if "top_ids" in row else None
        return Sample(row["key"], row["prompt"], row["reply"], row["cut"], top, "unconstrained" in row)

    def _scan(self) -> Iterator[tuple[int, Sample]]:
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    yield offset, self._decode(line)
                except (ValueError, KeyError, TypeError):
                    log.warning("%s, line %d is incomplete, and is left out.", self.path, number)
                offset += len(line)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, sample: Sample) -> None:
        with self.path.open("ab+") as stream:
            if stream.tell():
                stream.seek(-1, os.SEEK_END)
                if stream.read(1) != b"\n":
                    stream.write(b"\n")
            offset = stream.tell()
            stream.write(_encode(sample))
        self.entries[sample.key] = _indexed(offset, sample)

    def read(self, key: str) -> Sample:
        with self.path.open("rb") as stream:
            stream.seek(self.entries[key].offset)
            return self._decode(stream.readline())

    def remove(self, keys: Collection[str]) -> None:
        """Rewrite the file without these replies, and without incomplete lines."""
        with atomic(self.path) as partial, partial.open("wb") as stream:
            stream.writelines(_encode(sample) for _, sample in self._scan() if sample.key not in keys)
        self.entries = self._index()
