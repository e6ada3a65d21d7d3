"""Open the teacher that a recipe asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle_train.recipe.model import Recipe
from eagle_train.target.tensors import TargetTensors
from eagle_train.teacher.embedded import EmbeddedTeacher
from eagle_train.teacher.interface import Teacher


@contextmanager
def open_teacher(
    recipe: Recipe, tensors: TargetTensors, aux_layers: tuple[int, ...], scratch: Path, *, states: bool
) -> Iterator[Teacher]:
    yield EmbeddedTeacher(recipe, tensors, aux_layers)
