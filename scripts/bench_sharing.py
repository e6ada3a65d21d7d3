"""What sharing prefixes saves on agents' sessions: in disk, in capture and in training."""

import argparse
import json
import time
from itertools import groupby, pairwise
from pathlib import Path

import torch

from eagle_train.drafts.folder import read_head
from eagle_train.drafts.packing import pack
from eagle_train.records import Hyperparameters, common_prefix
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.target.model import CachedSequence
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.training.objective import Objective


def timed(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run whose states are captured")
    parser.add_argument("head", help="any head for its target and aux layers")
    arguments = parser.parse_args()

    run = StoredRun.existing(arguments.run)
    assert not run.index.is_branch.any(), "Capture it with train.branches=0."
    tensors = run.tensors
    head = read_head(arguments.head, tensors).build(tensors)
    fed = sorted(run.journal.read(key).tokens[:-1] for key in run.store)
    tokens = sum(map(len, fed))
    distinct = tokens - sum(common_prefix(a, b) for a, b in pairwise(map(torch.tensor, fed)))
    replies = sum(record.length - record.prompt_length for record in map(run.store.record, run.store))
    aux, final = 2 * head.spec.aux_width, 2 * head.spec.target_hidden_size

    # Capturing each turn alone is slow, so the times are of the conversation with the median count of turns.
    items = [item for split in ("train", "validation", "test") for item in splits.examples(run, split)]
    conversations = sorted(
        (list(turns) for _, turns in groupby(items, lambda item: item.conversation)), key=len
    )
    keys = [item.key for item in conversations[len(conversations) // 2]]
    samples, features = [run.journal.read(key) for key in keys], [run.store.read(key) for key in keys]
    teacher = EmbeddedTeacher(run.recipe, tensors, head.spec.aux_layers)
    objective = Objective(head, tensors.output_rows(head.draft_ids), Hyperparameters())
    objective(pack(features[:1]))[0].backward()
    result = {
        "turns": len(fed),
        "tokens": tokens,
        "distinct_tokens": distinct,
        "stored_bytes": run.store.size(),
        "bytes_of_distinct_tokens": distinct * aux + replies * final,
        "bytes_at_one_sample_a_turn": tokens * aux + replies * final,
        "timed_turns": len(keys),
        "capture_seconds_shared": timed(lambda: list(teacher.capture(samples))),
        "capture_seconds_apart": timed(
            lambda: [len(CachedSequence(teacher.model).feed(s.tokens[:-1]).aux) for s in samples]
        ),
        "training_seconds_shared": timed(lambda: objective(pack(features))[0].backward()),
        "training_seconds_apart": timed(lambda: [objective(pack([each]))[0].backward() for each in features]),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
