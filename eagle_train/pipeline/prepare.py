"""Make the head from which training starts, and measure any old head first."""

from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from eagle_train.assess.scorer import Scorer
from eagle_train.errors import InputError
from eagle_train.files import write_json
from eagle_train.formats.config import HeadConfig
from eagle_train.formats.folder import StoredHead, read_head
from eagle_train.head import vocabulary
from eagle_train.head.spec import HeadSpec
from eagle_train.pipeline import splits
from eagle_train.pipeline.run import START_VERSION
from eagle_train.pipeline.session import Session
from eagle_train.pipeline.states import RunStates
from eagle_train.progress import log
from eagle_train.records import Split
from eagle_train.training.method import Method, method_for
from eagle_train.training.schedule import Item, epoch_tokens
from eagle_train.training.scoring import Scored, total
from eagle_train.training.start import fitted, grown_output_layer, new_weights

GROW_BELOW_COVERAGE = 0.98
GROWTH_MAY_COST = 0.01
ROWS_AN_INPUT = 8
"""The fitted start reads about this many rows for each of `fc`'s inputs, if there are so many."""


def measure(
    session: Session, stored: StoredHead, split: Split, *, replay: bool = False, depth: int = 0
) -> list[Scored]:
    scorer = Scorer(stored.build(session.tensors), session.recipe.compute)
    with RunStates(session.run, session.tensors) as states:
        return scorer.score(
            states.read(splits.keys(session.run, split, replay=replay)),
            max(depth, session.recipe.eval.k),
        )


def acceptance_length(session: Session, stored: StoredHead, split: Split, *, replay: bool = False) -> float:
    return total(measure(session, stored, split, replay=replay), session.recipe.eval.k).length


def _fitted(
    session: Session, spec: HeadSpec, weights: dict[str, Tensor], members: list[Item]
) -> dict[str, Tensor]:
    """On an even spread of the training samples."""
    stride = max(1, sum(item.supervised for item in members) // (ROWS_AN_INPUT * spec.aux_width))
    keys = [item.key for item in members[::stride]]
    log.info("Fitting the start on %d samples.", len(keys))
    with RunStates(session.run, session.tensors) as states:
        return fitted(weights, spec, states.read(keys))


def _new(session: Session, counts: Tensor, members: list[Item], method: Method) -> StoredHead:
    spec, recipe = session.head, session.recipe
    if recipe.head.draft_vocab_size == "auto":
        spec = replace(spec, draft_vocab_size=vocabulary.automatic_size(counts))
    draft_ids = vocabulary.choose(counts, spec.draft_vocab_size)
    weights = new_weights(spec, session.tensors, draft_ids, method.seed)
    if method.fitted_start:
        weights = _fitted(session, spec, weights, members)
    return StoredHead(HeadConfig.for_target(spec, session.target), weights, draft_ids)


def _grown(session: Session, old: StoredHead, counts: Tensor, before: float) -> tuple[StoredHead, float]:
    """The new rows are made more timid until they cost next to nothing on the validation split."""
    ids = vocabulary.grown(old.draft_ids, counts)
    config = replace(old.config, spec=replace(old.config.spec, draft_vocab_size=len(ids)))
    for confidence in (1.0, 0.75, 0.5, 0.0):
        rows = grown_output_layer(
            old.weights["lm_head.weight"], old.draft_ids, ids, session.tensors, confidence
        )
        grown = replace(old, config=config, weights=old.weights | {"lm_head.weight": rows}, draft_ids=ids)
        if (after := acceptance_length(session, grown, "validation")) >= (1 - GROWTH_MAY_COST) * before:
            break
    return grown, after


def _continued(session: Session, init: str, counts: Tensor) -> tuple[StoredHead, dict[str, Any]]:
    """The head to start from, and what `start.json` records of the old one."""
    head, settings = read_head(init, session.tensors), session.recipe.head
    own_layers = head.config.spec.aux_layers == session.head.aux_layers
    head = replace(
        head, config=replace(head.config, spec=replace(head.config.spec, aux_layers=session.head.aux_layers))
    )
    length = acceptance_length(session, head, "validation")
    coverage = vocabulary.coverage(head.draft_ids, counts)
    tested, k = measure(session, head, "test"), session.recipe.eval.k
    facts: dict[str, Any] = {
        "on_its_own_layers": own_layers,
        "validation": length,
        "test": total(tested, k).length,
        "draft_vocab_size": len(head.draft_ids),
        "vocab_coverage": coverage,
    }
    if splits.keys(session.run, "test", replay=True):
        facts["replay_test"] = acceptance_length(session, head, "test", replay=True)
    log.info(
        "The old head: validation acceptance length %.3f; its vocabulary has %.1f%% of the replies' tokens.",
        length,
        100 * coverage,
    )
    if head.config.spec != session.head:
        head = replace(head, config=replace(head.config, spec=session.head))
        facts["validation_after_move"] = length = acceptance_length(session, head, "validation")
        log.info("On the new rope and context, before training: %.3f.", length)
    if coverage < 1 and (
        coverage < GROW_BELOW_COVERAGE if settings.grow_vocab is None else settings.grow_vocab
    ):
        head, facts["validation_after_growth"] = _grown(session, head, counts, length)
        log.info(
            "With %d tokens, before training: %.3f.", len(head.draft_ids), facts["validation_after_growth"]
        )
    rounds = {scored.key: scored.rounds(k) for scored in tested} if own_layers else None
    return head, {"old_head": facts, "old_rounds": rounds}


def prepare(session: Session) -> None:
    """Write `start/`, then `start.json`. From then on the training settings and data are fixed."""
    run, init = session.run, session.recipe.head.init
    for split in ("train", "validation", "test"):
        if not splits.keys(run, split):
            raise InputError(
                f"The {split} split has no reply of two tokens or more",
                "Give more traffic, or raise --max-tokens.",
            )
    members = splits.training_items(run, session.recipe.train)
    counts = splits.token_counts(
        run, splits.items(run, "train") if init else members, session.target.vocab_size
    )
    method = method_for(session.recipe, session.head, epoch_tokens(members))
    head, old = (
        _continued(session, init, counts)
        if init
        else (_new(session, counts, members, method), {"old_head": None, "old_rounds": None})
    )
    longest = max(item.prompt_tokens + item.supervised + 1 for item in members)
    if not init or (head.config.trained_context and method.epochs):
        head = replace(
            head, config=replace(head.config, trained_context=max(longest, head.config.trained_context or 0))
        )
    if not init or method.epochs:
        head = replace(head, config=replace(head.config, target_mark=session.tensors.mark))
    head.write(run.folder / "start")
    write_json(
        run.folder / "start.json", {"version": START_VERSION, "method": asdict(method), **old}, indent=None
    )
