"""The reply journal: each reply as it arrives, without the prefix that an earlier one has."""

import json
from pathlib import Path

import numpy as np

from eagle_train.files import atomic, read_versioned, write_json
from eagle_train.records import Sample, TopLogprobs
from eagle_train.store import version_1
from eagle_train.store.keys import Keys, as_text
from eagle_train.store.samples import Samples
from eagle_train.store.table import CUT, SAMPLE, UNCONSTRAINED, Record
from eagle_train.store.tree import Tokens, TokenTree

JOURNAL_VERSION = 2
WINDOW = 4096
"""Replies share tokens only within so many, or damage to the first one would lose them all."""


class Journal(Samples):
    """One of version 1, which is a file beside `folder`, is read whole and left as it is until `upgrade`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._old = folder, folder.with_suffix(".jsonl")
        self.tree = TokenTree(folder, nameless=self._old.exists() and not folder.exists(), window=WINDOW)
        if self.tree.nameless:
            for sample in version_1.replies(self._old):
                self.add(sample)
        elif folder.exists():
            read_versioned(folder / "manifest.json", JOURNAL_VERSION)

    def _begin_as(self, tree: TokenTree) -> None:
        with atomic(self.folder) as partial:
            partial.mkdir()
            write_json(partial / "manifest.json", {"version": JOURNAL_VERSION})
            tree.copy_to(partial)
        self.tree = TokenTree(self.folder, window=WINDOW)

    def upgrade(self) -> None:
        if self.tree.nameless:
            self._begin_as(self.tree)
        self._old.unlink(missing_ok=True)

    def add(self, sample: Sample) -> None:
        """A key that is here keeps its reply."""
        if sample.key in self:
            return
        if not (self.tree.table.places or self.tree.nameless or self.folder.exists()):
            self._begin_as(self.tree)
        tokens = np.array(sample.tokens, np.int32)
        way, shared = self.tree.locate(tokens)
        flags = SAMPLE | CUT * sample.cut | UNCONSTRAINED * sample.unconstrained
        record = Record(
            bytes.fromhex(sample.key), shared=shared, prompt_length=len(sample.prompt), flags=flags
        )
        notes = json.dumps([sample.top.ids, sample.top.logprobs]).encode() if sample.top else b""
        self.tree.add(record, tokens, way, notes)

    def read(self, key: str) -> Sample:
        record = self.record(key)
        tokens, notes = self.tree.tokens(record).tolist(), self.tree.notes(record)
        prompt, reply = tokens[: record.prompt_length], tokens[record.prompt_length :]
        top = TopLogprobs(*json.loads(notes)) if notes else None
        return Sample(key, prompt, reply, bool(record.flags & CUT), top, bool(record.flags & UNCONSTRAINED))

    def tokens_of(self, theirs: Record) -> Tokens | None:
        """Those of another tree's sample, if this is the same one."""
        ours = self.tree.table.find(theirs.key.hex())
        return self.tree.tokens(ours) if ours and ours.length == theirs.length else None

    def borrow(self, other: "Journal", keys: Keys) -> None:
        """Take on those of `keys` that the other has."""
        keys = keys[other.has(keys) & ~self.has(keys)]
        if len(keys) == len(other) > 0 and not self.folder.exists():
            self._begin_as(other.tree)
            return
        for key in as_text(keys):
            self.add(other.read(key))

    def keep_only(self, keys: Keys) -> None:
        """Erase the other replies."""
        self.tree.remove(~self.among(keys))
