"""Build a Recipe from a file or a built-in name, what it extends, and overrides."""

import difflib
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from deepmerge import Merger
from pydantic import ValidationError

from eagle_train.errors import InputError
from eagle_train.files import check_version
from eagle_train.progress import log
from eagle_train.recipe import flags, text
from eagle_train.recipe.keys import KEYS, nested
from eagle_train.recipe.model import RECIPE_VERSION, Recipe

_merge = Merger([(dict, ["merge"])], ["override"], ["override"]).merge


def shipped(name: str) -> Path:
    """The wheel holds `recipes` and `data` inside the package, and a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("*.yaml"))}


def _nearest(word: object, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0)[0]


def locate(source: str | Path, beside: Path) -> Path:
    path, names = beside / Path(source).expanduser(), built_in()
    if str(source) in names and not path.is_file():
        return names[str(source)]
    if not path.exists():
        raise InputError(
            f"There is no recipe file or built-in recipe {str(source)!r}",
            f"Did you mean {_nearest(source, names)}? Built in: {', '.join(names)}.",
        )
    return path


def _laid_over(beneath: dict[str, Any], content: dict[str, Any], where: str) -> dict[str, Any]:
    """Valid, and with `server.extra_args` moved into `server.args`, which is all that a run stores or reads."""
    before = beneath.get("server", {}).get("args", [])
    content = _merge(beneath, content)
    server = _validate(content, where).server
    args = flags.left_out(server.args, server.extra_args) + server.extra_args
    # Whoever gives an empty list means to drop them all.
    if server.args and (
        dropped := [flag[0] for flag in map(flags.FLAG.match, flags.left_out(before, args)) if flag]
    ):
        log.warning(
            "%s: server.args replaces the recipe's flags, and so drops %s. To keep them, give yours as server.extra_args.",
            where,
            ", ".join(dropped),
        )
    return _merge(content, {"server": {"args": args, "extra_args": []}}) if server.extra_args else content


def _read(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"The recipe {path} extends itself", "Remove its `extends`.")
    # A section may be left empty, while `head.init: null` unsets a key.
    given = {key: value for key, value in text.read(path).items() if value is not None or "." in str(key)}
    content = nested(given, str(path), once=True)
    check_version(path, content.get("version", RECIPE_VERSION), RECIPE_VERSION)
    parent = content.pop("extends", None)
    beneath = _read(locate(str(parent), path.parent), (*children, path.resolve())) if parent else {}
    return _laid_over(beneath, content, str(path))


def _validate(content: dict[str, Any], where: str) -> Recipe:
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        problems, keys = error.errors(), list(KEYS)
    path = ".".join(str(part) for part in problems[0]["loc"])
    if problems[0]["type"] == "extra_forbidden":
        moved = [key for key in keys if key.rpartition(".")[2] == path.rpartition(".")[2]]
        raise InputError(
            f"{where}: there is no setting {path}", f"Did you mean {_nearest(path, moved or keys)}?"
        )
    key = max((key for key in keys if f"{path}.".startswith(f"{key}.")), key=len, default=path)
    problems = [p for p in problems if ".".join(map(str, p["loc"])).startswith(key)]
    value = problems[0]["input"]
    fix = ", or ".join(
        dict.fromkeys(
            p["msg"].removeprefix("Input should be ").removeprefix("Value error, ") for p in problems
        )
    )
    fix = f"It must be {fix}." if problems[0]["msg"].startswith("Input should be") else f"Correct it: {fix}."
    choices = [
        word for p in problems for word in re.findall(r"'(\w+)'", p.get("ctx", {}).get("expected", ""))
    ]
    if choices and isinstance(value, str):
        fix += f" Did you mean {_nearest(value, choices)}?"
    if isinstance(value, str) and problems[-1]["type"] in ("model_type", "dict_type"):
        fix = f"It takes keys with values, as in {{key: value}}. {text.SPACE_AFTER_COLON}"
    raise InputError(f"{where}: {key} cannot be {value!r:.80}", fix)


def load_recipe(
    source: str | Path | None,
    overrides: Mapping[str, Any],
    base: Mapping[str, Any] | None = None,
    under: Mapping[str, Any] | None = None,
) -> Recipe:
    """`overrides` has dotted keys, and wins. `base` stands in where there is no `source`; `under` lies beneath either."""
    content = deepcopy(dict(base or {})) if source is None else _read(locate(source, Path()))
    content = _merge(deepcopy(dict(under or {})), content)
    where = "The arguments"
    return Recipe.model_validate(_laid_over(content, nested(overrides, where, once=False), where))
