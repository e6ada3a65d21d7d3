"""Make a run's data: the replies to its traffic and, where those are few, branches of them."""

import shutil
from contextlib import nullcontext

from eagle_train.progress import log
from eagle_train.run import splits, status
from eagle_train.run.attempt import Run
from eagle_train.run.branches import Branches, planned
from eagle_train.run.requests import Requests
from eagle_train.sizing import estimate
from eagle_train.stages.begin import borrow
from eagle_train.stages.data import make_data, one_server
from eagle_train.store.keys import Keys
from eagle_train.training.defaults import branch_share

DISK_SHARE = 0.5
"""Of the room that the head's own files will leave, branches take at most this."""


def _share(run: Run) -> float:
    recipe, tokens = run.recipe, splits.own_tokens(run)
    if not (share := branch_share(recipe, run.spec, tokens)) or run.streams or not tokens:
        return share
    room = shutil.disk_usage(run.store.folder).free - estimate.weights_bytes(recipe, run.spec, run.target)
    fits = max(DISK_SHARE * room / (tokens * estimate.reply_token_bytes(recipe, run.spec)), 0)
    if fits < share:
        log.warning(
            "The disk has room for %.1f tokens of branches for each reply token, and not %.1f.", fits, share
        )
    return min(fits, share)


def _chosen(run: Run, *, may_ask: bool) -> Keys:
    """`--from` without traffic leaves the target alone, so it has only the branches that the other run made."""
    if may_ask or not (source := run.source):
        return planned(run, _share(run))
    asked = run.recipe.train.branches
    keys = source.index.branches if asked is None else planned(run, asked)
    return keys[source.journal.has(keys)]


def _add_branches(run: Run, *, may_ask: bool) -> None:
    if not len(keys := _chosen(run, may_ask=may_ask)):
        return
    run.index = run.index.with_branches(keys)
    run.save()
    if run.source:
        borrow(run, run.source)
    if count := int((status.unanswered(run) & run.index.is_branch).sum()):
        log.info(
            "The target also writes %s branches of the replies. train.branches=0 does without.", f"{count:,}"
        )


def make_data_with_branches(run: Run, requests: Requests) -> None:
    may_branch = not run.training_began and branch_share(run.recipe, run.spec, 0) > 0
    asks_twice = may_branch and requests.has_prompts and (status.unanswered(run) & ~run.index.is_branch).any()
    with one_server(run, run.all_layers) if asks_twice else nullcontext():
        make_data(run, requests, states=True)
        if not (run.training_began or run.index.is_branch.any()):
            _add_branches(run, may_ask=requests.has_prompts)
        if run.index.is_branch.any():
            make_data(run, Branches(run), states=True)
