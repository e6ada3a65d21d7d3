"""One of the ranks that `--nproc` starts. Its argument is the run folder."""

import json
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from eagle_train.errors import EagleTrainError, failure_of
from eagle_train.processes import end_with_parent
from eagle_train.progress import console, show_messages, waiting
from eagle_train.stages.launch import ERROR_FILE, STARTED, Rendezvous


def _leave_word(folder: Path, error: EagleTrainError) -> None:
    """The first error is the cause. Those of the other ranks follow from it."""
    with suppress(OSError), (folder / ERROR_FILE).open("x") as file:
        json.dump({"cause": error.cause, "fix": error.fix}, file)


def main(folder: Path) -> None:
    end_with_parent(signal.SIGKILL)
    # Progress keeps the real stdout. What DeepSpeed prints there goes to the log with stderr.
    console.file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    show_messages(logging.INFO if os.environ["RANK"] == "0" else logging.ERROR)
    if os.environ["RANK"] == "0":
        print(STARTED, file=sys.stderr, flush=True)
    rendezvous = Rendezvous(folder)
    try:
        with waiting("training to finish"):
            rendezvous.follow() if rendezvous.rank else rendezvous.train(folder)
    except Exception as error:
        _leave_word(folder, failure_of(error))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
