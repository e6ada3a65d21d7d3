"""Open the teacher that a recipe asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.teacher.interface import Needs, Teacher
from eagle_train.teacher.served.fleet import Fleet
from eagle_train.teacher.served.http import LONGEST_WAIT, Server
from eagle_train.teacher.served.managed import STATES_FOLDER, managed_server
from eagle_train.teacher.served.roll_call import Absence
from eagle_train.teacher.served.teacher import ServedTeacher


@contextmanager
def open_teacher(
    recipe: Recipe,
    tensors: TargetTensors,
    aux_layers: tuple[int, ...],
    scratch: Path,
    needs: Needs,
    absence: Absence = "tolerated",
) -> Iterator[Teacher]:
    """The given servers, else a launched one, else the target in this process."""
    settings = recipe.server
    if not (settings.urls or settings.launch):
        if settings.top_logprobs or settings.capture in ("inline", "prefill"):
            raise InputError(
                "server.capture and server.top_logprobs need a server",
                "Pass --server, or set server.launch=true.",
            )
        yield EmbeddedTeacher(recipe, tensors, aux_layers)
        return
    with ExitStack() as stack:
        urls = settings.urls or [
            stack.enter_context(managed_server(recipe, tensors.spec, aux_layers, scratch))
        ]
        servers = [stack.enter_context(closing(Server(url, settings))) for url in dict.fromkeys(urls)]
        fleet = Fleet(servers, tensors.spec, absence)
        for probed in fleet.present:
            if probed.server.states_folder == scratch / STATES_FOLDER:
                fleet.health[
                    probed.server
                ].awaited_for = LONGEST_WAIT  # We launched it, and nobody restarts it.
        teacher = ServedTeacher(recipe, tensors, aux_layers, fleet, needs)
        if needs != "replies":
            log.info("States come from %s.", teacher.mode)
        yield teacher
