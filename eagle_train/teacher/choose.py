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
from eagle_train.teacher.served.http import Server
from eagle_train.teacher.served.managed import managed_server
from eagle_train.teacher.served.probe import probe
from eagle_train.teacher.served.teacher import ServedTeacher


@contextmanager
def open_teacher(
    recipe: Recipe, tensors: TargetTensors, aux_layers: tuple[int, ...], scratch: Path, needs: Needs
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
        fleet = [probe(server, tensors.spec) for server in servers]
        teacher = ServedTeacher(recipe, tensors, aux_layers, fleet, needs)
        if needs != "replies":
            log.info("States come from %s.", teacher.mode)
        yield teacher
