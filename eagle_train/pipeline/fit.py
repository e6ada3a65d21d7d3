"""The train stage. Every rank runs `fit`, and needs nothing but the run folder."""

from eagle_train.files import digest
from eagle_train.formats.folder import read_head
from eagle_train.head.spec import HeadSpec
from eagle_train.pipeline import splits
from eagle_train.pipeline.run import Run
from eagle_train.pipeline.states import RunStates
from eagle_train.training.engine import Engine
from eagle_train.training.loop import Trainer
from eagle_train.training.method import Method, plain_method
from eagle_train.training.objective import Objective
from eagle_train.training.schedule import Item, epoch_tokens, plan_steps


def schedule_of(run: Run, spec: HeadSpec) -> tuple[Method, list[list[Item]]]:
    """The method with which training began, and its steps."""
    settings, recorded = run.recipe.train, run.start().get("method")
    items = splits.training_items(run, settings)
    method = Method(**recorded) if recorded else plain_method(settings, spec, epoch_tokens(items))
    return method, plan_steps(items, method)


def fit(run: Run, engine_kind: type[Engine] = Engine) -> None:
    recipe = run.recipe
    target = run.target(recipe)
    assert target is not None
    tensors = run.tensors(target)
    head = read_head(run.folder / "start", tensors).build(tensors)
    method, steps = schedule_of(run, head.spec)
    engine = engine_kind(Objective(head, tensors.output_rows(head.draft_ids), method), recipe.compute)
    engine.objective.fuse()
    run_id = digest([str(run.folder), (run.folder / "start.json").stat().st_mtime_ns])[:16]
    with RunStates(run, tensors, engine.ranks) as states:
        Trainer(engine, recipe, states, steps, splits.keys(run, "validation"), run.folder, run_id).run()
