"""Move a run to a point release of its target: the stored prompts are answered again, beside the old states."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eagle_train.errors import InputError
from eagle_train.files import remove
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Request, Sampling
from eagle_train.run.attempt import Run
from eagle_train.run.folder import INCUMBENT_FOLDER, MOVING_IN, StoredRun
from eagle_train.run.index import Index
from eagle_train.run.ledger import Ledger
from eagle_train.run.requests import Requests
from eagle_train.stages.begin import begin
from eagle_train.stages.data import make_data
from eagle_train.stages.refresh.retention import retire
from eagle_train.target.spec import TargetSpec

STAGING = "new-target"
SHAPE = "model_type", "hidden_size", "num_hidden_layers", "vocab_size"
PARTS = "features", "replies", "target", "requests.npz", "index.json", "run.json"


class StoredPrompts(Requests):
    """A run keeps each request's prompt and temperature, and of its other settings only a limit that cut its reply."""

    def __init__(self, run: Run, old: StoredRun) -> None:
        super().__init__(run, (), ())
        self._old, self._index = old, old.index.only(old.holdings.answered).own
        self.has_prompts = True

    def index(self) -> Index:
        return self._index

    def __iter__(self) -> Iterator[Request]:
        for each in self._index:
            sample = self._old.journal.read(each.key)
            sampling = Sampling(each.temperature, max_tokens=len(sample.reply) if sample.cut else None)
            yield Request(
                each.key, each.conversation, sampling=sampling, rendered=sample.prompt, split=each.split
            )


def check_move(run: StoredRun, new: TargetSpec) -> None:
    old = run.target
    if elsewhere := [path for name in PARTS if (path := run.folder / name).is_symlink() or path.is_mount()]:
        fix = f"Move it into the run folder. Or run `distill` with a new --out and --init {run.folder / 'head'}."
        raise InputError(
            f"{elsewhere[0]} is a link or a mount point, and a new target replaces it whole", fix
        )
    for name in SHAPE:
        if getattr(old, name) != getattr(new, name):
            cause = f"{new.repository} has a {name} of {getattr(new, name)}, and the run's target has {getattr(old, name)}"
            raise InputError(cause, "A head cannot follow that. Run `distill` on the logs, with a new --out.")


def retarget(old: StoredRun, recipe: Recipe) -> None:
    """The run stays as it is until every reply is made."""
    folder = old.folder / STAGING
    if (begun := StoredRun(folder)).exists and begun.recipe.target.model != recipe.target.model:
        remove(folder)
    folder.mkdir(exist_ok=True)
    new = Run(folder, recipe, None)
    new.forgotten, new.state.began = old.forgotten, old.state.began
    log.info("The run's %s prompts go to %s.", f"{len(old.index.own):,}", recipe.target.model)
    with StoredPrompts(new, old) as prompts:
        begin(new, prompts, states=True, training=False)
        make_data(new, prompts, states=True)
    retire(new, new.index.column(lambda _: False))
    kept = old.state.recipe | {"target": new.state.recipe["target"]}
    new.state = replace(new.state, recipe=kept, reading=old.state.reading, prompt_check=None)
    new.save()
    folder.rename(old.folder / MOVING_IN)
    move_in(old.folder)


def move_in(home: Path) -> None:
    """Does nothing unless a new target's data is ready. After a kill, it goes on."""
    if not (folder := home / MOVING_IN).exists():
        return
    ledger = Ledger.of(home)
    remove(ledger.next_folder)
    remove(home / INCUMBENT_FOLDER)
    ledger.due = ledger.new_target = True
    ledger.save()
    for name in PARTS:
        if (folder / name).exists():
            if (folder / name).is_dir():
                remove(home / name)
            (folder / name).replace(home / name)
    StoredRun(home).save()  # As that of a refreshed run.
    remove(folder)
