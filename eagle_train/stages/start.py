"""Make the head from which training starts, and measure any old head first."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from eagle_train.assess.scorer import acceptance_length, score_split
from eagle_train.drafts import vocabulary
from eagle_train.drafts.config import HeadConfig
from eagle_train.drafts.folder import OUTPUT, StoredHead, read_head
from eagle_train.drafts.interface import Output
from eagle_train.drafts.kinds import kind_of
from eagle_train.drafts.vocabulary import grown_output_layer
from eagle_train.errors import InputError
from eagle_train.files import read_versioned, write_json
from eagle_train.progress import log, waiting
from eagle_train.records import Features, Hyperparameters
from eagle_train.run import splits
from eagle_train.run.attempt import Run
from eagle_train.run.folder import START_VERSION
from eagle_train.run.ledger import Ledger
from eagle_train.run.states import RunStates
from eagle_train.training.defaults import hyperparameters_for
from eagle_train.training.examples import Examples
from eagle_train.training.schedule import epoch_tokens
from eagle_train.training.scoring import total

GROWTH_MAY_COST = 0.01
MOST_COUNTED = 100_000
"""Replies of the replay, to tell which tokens it needs."""
ROWS_AN_INPUT = 8
"""A new head may read about this many rows for each of its aux values, if there are so many."""


def _spread(run: Run, members: Examples) -> Iterator[Features]:
    stride = max(1, int(members.supervised.sum()) // (ROWS_AN_INPUT * run.spec.aux_width))
    keys = members[::stride].hex_keys()
    log.info("Fitting the start on %d samples.", len(keys))
    with RunStates(run) as states:
        yield from states.read(keys)


def _new(run: Run, counts: Tensor, members: Examples, hyper: Hyperparameters) -> StoredHead:
    spec = vocabulary.sized(run.spec, run.recipe.head, int(counts.count_nonzero()))
    draft_ids = vocabulary.choose(counts, spec.draft_vocab_size)
    weights = kind_of(spec).new_weights(spec, run.tensors, draft_ids, hyper, _spread(run, members))
    return StoredHead(HeadConfig.for_target(spec, run.target), weights, draft_ids).borrowing(run.tensors)


def _new_ids(run: Run, old: Tensor, counts: Tensor) -> Tensor | None:
    """For a head that is continued, if its vocabulary is to change."""
    coverage, asked = vocabulary.coverage(old, counts), run.recipe.head.grow_vocab
    wanted = coverage < 1 and (coverage < vocabulary.ENOUGH_COVERAGE if asked is None else asked)
    if not (size := run.refreshed and run.recipe.refresh.draft_vocab_size):
        return vocabulary.grown(old, counts) if wanted else None
    if kind_of(run.spec).output(run.spec) is not Output.OWN or (size == len(old) and not wanted):
        return None
    replay = splits.examples(run, "train", replay=True)
    earlier = splits.token_counts(run, replay[:: len(replay) // MOST_COUNTED + 1])
    return vocabulary.exchanged(old, size, counts, earlier)


def _grown(
    run: Run, old: StoredHead, ids: Tensor, before: float, trains_output: bool
) -> tuple[StoredHead, float]:
    """New rows that will be trained are made more timid until they cost next to nothing on the validation split."""
    config = replace(old.config, spec=replace(old.config.spec, draft_vocab_size=len(ids)))
    others = {
        name: vocabulary.grown_rows(old.weights[name], old.draft_ids, ids)
        for name in kind_of(config.spec).token_rows(config.spec)
    }
    given = old.weights[OUTPUT], old.draft_ids, ids, run.tensors
    timid = (grown_output_layer(*given, confidence) for confidence in (1.0, 0.75, 0.5, 0.0))
    for rows in timid if trains_output else [vocabulary.frozen_output_layer(*given)]:
        grown = replace(old, config=config, weights=old.weights | others | {OUTPUT: rows}, draft_ids=ids)
        if (after := acceptance_length(run, grown, "validation")) >= (1 - GROWTH_MAY_COST) * before:
            break
    return grown, after


def _continued(
    run: Run, init: str, counts: Tensor, hyper: Hyperparameters
) -> tuple[StoredHead, dict[str, Any]]:
    """The head to start from, and what `start.json` records of the old one."""
    head = read_head(init, run.tensors, vllm=run.vllm)
    own_layers = head.config.spec.aux_layers == run.spec.aux_layers
    head = head.changed(spec=replace(head.config.spec, aux_layers=run.spec.aux_layers))
    length = acceptance_length(run, head, "validation")
    coverage = vocabulary.coverage(head.draft_ids, counts)
    tested, k = score_split(run, head, "test"), run.recipe.eval.k
    facts: dict[str, Any] = {
        "on_its_own_layers": own_layers,
        "validation": length,
        "test": total(tested, k).length,
        "draft_vocab_size": len(head.draft_ids),
        "vocab_coverage": coverage,
    }
    if splits.keys(run, "test", replay=True):
        facts["replay_test"] = acceptance_length(run, head, "test", replay=True)
    log.info(
        "The old head: validation acceptance length %.3f; its vocabulary has %.1f%% of the replies' tokens.",
        length,
        100 * coverage,
    )
    if head.config.spec != run.spec:
        head = head.changed(spec=run.spec)
        facts["validation_after_move"] = length = acceptance_length(run, head, "validation")
        log.info("With the new settings, before training: %.3f.", length)
    if (ids := _new_ids(run, head.draft_ids, counts)) is not None:
        head, facts["validation_after_growth"] = _grown(
            run, head, ids, length, not (run.refreshed and hyper.freeze_output)
        )
        log.info(
            "With %d tokens, before training: %.3f.", len(head.draft_ids), facts["validation_after_growth"]
        )
    rounds = {scored.key: scored.rounds[k] for scored in tested} if own_layers else None
    return head, {"old_head": facts, "old_rounds": rounds}


def _parents_method(run: Run) -> Hyperparameters | None:
    """For a generation that continues another: how that one was trained."""
    if not (run.refreshed and (parent := Ledger.of(run.home).current_folder)):
        return None
    return Hyperparameters(**read_versioned(parent / "start.json", START_VERSION).get("method", {}))


@waiting("the draft vocabulary and the head's first weights")
def start(run: Run) -> None:
    """Leaves `start/`, then `start.json`. From then on the training settings and data are fixed."""
    for split in ("train", "validation", "test"):
        if not len(splits.examples(run, split)):
            cause = f"The {split} split has no reply of two tokens or more"
            raise InputError(cause, "Give more traffic, or raise --max-tokens.")
    init, members = run.recipe.head.init, splits.training_examples(run, run.recipe.train)
    growth = epoch_tokens(splits.examples(run, "train")) / splits.own_tokens(run)
    hyper = hyperparameters_for(run.recipe, run.spec, epoch_tokens(members), _parents_method(run), growth)
    old: dict[str, Any] = {"old_head": None, "old_rounds": None}
    if init:
        head, old = _continued(run, init, splits.token_counts(run, splits.examples(run, "train")), hyper)
    else:
        head = _new(run, splits.token_counts(run, members), members, hyper)
    if not init or hyper.epochs:
        head = head.changed(target_digest=run.tensors.digest)
    if not init or (hyper.epochs and head.config.trained_context):
        longest = int((members.prompt_tokens + members.supervised).max()) + 1
        head = head.changed(trained_context=max(longest, head.config.trained_context or 0))
    head.write(run.folder / "start")
    write_json(
        run.folder / "start.json", {"version": START_VERSION, "method": asdict(hyper), **old}, indent=None
    )
