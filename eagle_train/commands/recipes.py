"""`recipes`: the built-in recipes."""

from pathlib import Path
from typing import Any

from eagle_train.progress import waiting
from eagle_train.recipe.load import built_in, locate


@waiting("`recipes` to finish")
def recipes(name: str | None = None) -> dict[str, Any]:
    """Each one's first comment under `recipes`; or, given a name, that recipe's `text`."""
    if name is not None:
        return {"text": locate(name, Path()).read_text(encoding="utf-8")}
    first_lines = {
        name: path.read_text(encoding="utf-8").splitlines()[0] for name, path in built_in().items()
    }
    return {"recipes": {name: line.removeprefix("# ") for name, line in first_lines.items()}}
