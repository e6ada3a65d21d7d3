"""Convert traffic to OpenAI chat JSONL, and say what was found."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.files import atomic
from eagle_train.progress import waiting
from eagle_train.recipe.options import listed, resolve
from eagle_train.traffic import open_traffic
from eagle_train.traffic.containers.paths import expand
from eagle_train.traffic.values import encode


def _check_output(out: Path, paths: list[str]) -> None:
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a file", "Name a file, such as traffic.jsonl.")
    if any(Path(file.name).expanduser().resolve() == out for file in expand(paths)):
        raise InputError(f"--out {out} is one of the files to read", "Write it somewhere else.")


@waiting("`ingest` to finish")
def ingest(
    paths: Sequence[str | Path] | str | Path,
    *,
    out: str | Path,
    recipe: str | Path | None = None,
    limit: int | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the conversations in `paths` to `out`, which only its owner can read, and return their summary.

    `settings` maps dotted recipe keys to values.
    """
    selection = resolve(
        recipe, {"limit": limit, "since": since, "until": until, "settings": settings}
    ).traffic
    arguments = listed(paths)
    target = Path(out).expanduser().resolve()
    _check_output(target, arguments)
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = stack.enter_context(atomic(target))
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}", "Choose another --out.") from None
        file = stack.enter_context(os.fdopen(descriptor, "wb", buffering=2**20))
        traffic = stack.enter_context(open_traffic(arguments, selection, hold_out=False))
        file.writelines(encode(row) + b"\n" for row in traffic.rows())
    return {name: value for name, value in traffic.summary.items() if name != "splits"} | {"out": str(out)}
