"""Read journals and feature stores of version 1: JSON lines, and safetensors files that list their samples."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from eagle_train.files import check_version, digest
from eagle_train.progress import log, track
from eagle_train.records import Sample, TopLogprobs
from eagle_train.store.shards import Extent
from eagle_train.store.states import as_notes
from eagle_train.store.table import SAMPLE, UNERASED, Record
from eagle_train.store.tree import TokenTree

DAMAGE = SafetensorError, ValueError, KeyError, TypeError
DTYPES = {"BF16": "bfloat16", "F32": "float32", "I32": "int32", "I8": "int8"}


def replies(path: Path) -> Iterator[Sample]:
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            try:
                row = json.loads(line)
                check_version(path, row["version"], 1)
                top = TopLogprobs(row["top_ids"], row["top_logprobs"]) if "top_ids" in row else None
                yield Sample(row["key"], row["prompt"], row["reply"], row["cut"], top, "unconstrained" in row)
            except DAMAGE:
                log.warning("%s, line %d is incomplete, and is left out.", path, number)


class _File:
    def __init__(self, path: Path) -> None:
        self.tensors = safe_open(path, "pt")
        with path.open("rb") as stream:  # The library does not tell a tensor's offset.
            self.header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            self.start = stream.tell()
        self.samples: list[dict[str, Any]] = json.loads(self.header["__metadata__"]["records"])

    def extents(self, sample: dict[str, Any], *, summed: bool) -> dict[str, Extent] | None:
        """None for states that a power cut zeroed. Only a first token's can really be all zeros."""
        extents = {}
        for field in (field for field in sample["fields"] if field != "tokens"):
            entry = self.header[name := f"{sample['key']}.{field}"]
            extent = Extent(
                self.start + entry["data_offsets"][0], DTYPES[entry["dtype"]], entry["shape"], None
            )
            if summed:
                tensor = self.tensors.get_tensor(name)
                rows = tensor[not sample["shared"] :]
                if field in ("aux", "aux_scale", "final") and not all(
                    x.any(1).all() for x in rows.split(4096)
                ):
                    return None
                extent = extent._replace(sums=extent.sums_of(tensor))
            extents[field] = extent
        return extents


def list_states(tree: TokenTree) -> list[str]:
    """Record the samples of the files in the tree's folder, and return the files' names in the order of their
    numbers. For a tree that is kept, every state is read for its checksum, unless that was done before."""
    paths = sorted(tree.folder.glob("[!.]*.safetensors"), reverse=True)
    opened = lru_cache(64)(lambda number: _File(paths[number - 1]))
    children, unused, damaged = defaultdict(list), set(), set()
    for number in range(1, len(paths) + 1):
        try:
            for sample in opened(number).samples:
                children[sample["parent"]].append((number, sample))
        except DAMAGE:
            damaged.add(number)
    # Parents first, so that a sample whose prefix is lost counts as missing.
    count, ready, parents = sum(map(len, children.values())), children.pop(None, []), dict[str, Record]()
    with nullcontext() if tree.nameless else track("Adding checksums", count, "samples") as advance:
        for number, sample in ready:
            record = tree.table.find(sample["key"]) or _add(tree, opened(number), number, sample, parents)
            if record is None:
                damaged.add(number)
            elif record.shard != number:
                unused.add(number)
            elif parents.setdefault(sample["content"], record) is record:
                ready += children.pop(sample["content"], [])
            if advance:
                advance(1)
    for number in sorted(damaged):
        log.warning("%s is damaged. Its states are captured again if they are needed.", paths[number - 1])
    unused |= damaged | {number for orphans in children.values() for number, _ in orphans}
    for number in sorted(unused):
        tree.table.append(Record(shard=number, flags=UNERASED))
    tree.sync()
    return [path.name for path in paths]


def _add(
    tree: TokenTree, file: _File, number: int, sample: dict[str, Any], parents: dict[str, Record]
) -> Record | None:
    tokens, shared = file.tensors.get_tensor(f"{sample['key']}.tokens").numpy().copy(), sample["shared"]
    if digest(tokens.tolist()) != sample["content"]:
        return None
    if not (extents := file.extents(sample, summed=not tree.nameless)):
        return None
    way = [owner for owner, _ in tree.lineage(parents[sample["parent"]], shared - 1)[:1]] if shared else []
    end, key = max(extent.end for extent in extents.values()), bytes.fromhex(sample["key"])
    record = Record(
        key, end=end, shared=shared, prompt_length=sample["prompt_length"], shard=number, flags=SAMPLE
    )
    return tree.add(record, tokens, way, as_notes(extents))
