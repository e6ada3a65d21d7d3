"""Train the head: in this process, on ranks that we start, or on those of an outside launcher."""

from eagle_train.processes import release_memory
from eagle_train.run.attempt import Run
from eagle_train.run.trainer import fit_here, schedule_of
from eagle_train.stages.launch import Rendezvous, start_ranks
from eagle_train.training.backend import uses_deepspeed


def fit(run: Run, rendezvous: Rendezvous | None) -> int:
    """Leaves `checkpoints/` and `metrics.jsonl`. Returns the number of steps."""
    run.tensors.release()
    release_memory()
    steps = len(schedule_of(run, run.spec)[1])
    if not steps:
        return 0
    if rendezvous:
        rendezvous.train(run.folder)
    elif uses_deepspeed(run.recipe):
        start_ranks(run)
    else:
        fit_here(run)
    run.tensors.release()  # Streaming has used the output layer.
    release_memory()
    return steps
