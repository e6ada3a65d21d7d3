"""Make a run's data: the replies to its traffic and, where those are few, branches of them."""

import shutil
from contextlib import nullcontext
from functools import partial

from eagle_train.progress import log
from eagle_train.run import copying, splits, status
from eagle_train.run.attempt import Run
from eagle_train.run.branches import Branches, parents_of, planned, write_tasks
from eagle_train.run.requests import Requests
from eagle_train.sizing import estimate
from eagle_train.stages.begin import borrow
from eagle_train.stages.data import make_data, one_server
from eagle_train.training.defaults import MOST_TASKS, MadeUp, branch_share, made_up

DISK_SHARE = 0.5
"""Of the room that the head's own files will leave, branches take at most this."""


def _affordable(run: Run, tokens: int) -> MadeUp:
    recipe = run.recipe
    if not tokens or not sum(made_up(recipe, run.spec, tokens, quotes=True)):
        return MadeUp(0, 0)
    shares = partial(made_up, recipe, run.spec, tokens, quotes=copying.suits(run, parents_of(run)))
    if run.streams:
        log.warning("Under store.max_gb, only replies whose states are stored get branches.")
        return shares()
    room = shutil.disk_usage(run.store.folder).free - estimate.weights_bytes(recipe, run.spec, run.target)
    fits = max(DISK_SHARE * room / (tokens * estimate.reply_token_bytes(recipe, run.spec)), 0)
    if fits < (wanted := sum(shares())):
        log.warning(
            "The disk has room for %.1f tokens of branches for each reply token, not %.1f.", fits, wanted
        )
    return shares(room=fits)


def _shares(run: Run) -> MadeUp:
    """Too few tasks are of no use, so the replies that may branch also get the tasks of those that may not."""
    tokens = splits.distinct_tokens(run)
    shares = _affordable(run, tokens)
    if not shares.tasks or run.recipe.train.copying is not None:
        return shares
    may_branch = int((run.holdings.reply_tokens[parents_of(run)] - 1).sum())
    return shares._replace(tasks=min(MOST_TASKS, shares.tasks * (tokens / max(may_branch, 1))))


def _choose(run: Run, *, may_ask: bool) -> None:
    """`--from` without traffic leaves the target alone, so it has only branches that the other run made."""
    keys, source = planned(run, _shares(run)), run.source
    if source and not may_ask:
        keys = keys[source.journal.has(keys)]
    run.index = run.index.with_branches(keys)
    run.save()  # The index first, or a kill could lose them.
    run.state.branches_due = False
    run.save()
    if source and len(keys):
        borrow(run, source)
    if (lacking := status.unanswered(run) & run.index.is_branch).any():
        tasks = int((lacking & run.index.is_task).sum())
        log.info(
            "As the traffic is scarce, the target also writes %s branches of the replies%s. train.branches=0 does without.",
            f"{int(lacking.sum()) - tasks:,}",
            f", and reads {tasks:,} copying tasks" * bool(tasks),
        )


def _needs_the_target(run: Run) -> bool:
    """For the traffic itself."""
    lacking = status.unanswered(run) | run.index.having(status.uncaptured(run))
    return bool((lacking & ~run.index.is_branch).any())


def make_data_with_branches(run: Run, requests: Requests, *, states: bool) -> None:
    """Unless they are asked for, only a command that needs the target anyway adds branches."""
    asks, state = _needs_the_target(run), run.state
    train = run.recipe.train
    asked_for = (train.branches or train.copying) and not run.index.is_branch.any()
    wanted = asks and requests.has_prompts and branch_share(run.recipe, run.spec, 0)
    if (asked_for or wanted) and not run.training_began:
        state.branches_due = True
        run.save()
    if not states:
        make_data(run, requests, states=False)
        return
    asks_twice = asks and (state.branches_due or run.index.is_branch.any())
    with one_server(run, run.all_layers) if asks_twice else nullcontext():
        make_data(run, requests, states=True)
        if state.branches_due:
            _choose(run, may_ask=requests.has_prompts)
        if run.index.is_branch.any():
            write_tasks(run)
            make_data(run, Branches(run), states=True)
