"""The train stage. Every rank runs `fit`, and needs nothing but the run folder."""

from eagle_train.files import digest
from eagle_train.formats.folder import read_head
from eagle_train.ops.attention import tiled_attention
from eagle_train.ops.select import attention_for
from eagle_train.pipeline import splits
from eagle_train.pipeline.run import Run
from eagle_train.pipeline.states import RunStates
from eagle_train.training.engine import Engine
from eagle_train.training.loop import Trainer
from eagle_train.training.objective import Objective
from eagle_train.training.schedule import Item, plan_steps


def steps_of(run: Run) -> list[list[Item]]:
    settings = run.recipe.train
    return plan_steps(splits.training_items(run, settings), settings)


def fit(run: Run, engine_kind: type[Engine] = Engine) -> None:
    recipe = run.recipe
    target = run.target(recipe)
    assert target is not None
    tensors = run.tensors(target)
    head = read_head(run.folder / "start", tensors).build(tensors)
    objective = Objective(
        head,
        tensors.output_rows(head.draft_ids),
        recipe.train.unroll,
        recipe.train.step_decay,
        tiled_attention,
    )
    engine = engine_kind(objective, recipe.train, recipe.compute)
    objective.kernel = attention_for(engine.device, head.fc.weight.dtype, head.stack[0].self_attn.shapes)
    run_id = digest([str(run.folder), (run.folder / "start.json").stat().st_mtime_ns])[:16]
    with RunStates(run, tensors, engine.ranks) as states:
        Trainer(
            engine, recipe, states, steps_of(run), splits.keys(run, "validation"), run.folder, run_id
        ).run()
