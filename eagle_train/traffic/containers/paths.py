"""From traffic arguments to files."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from eagle_train.errors import InputError
from eagle_train.traffic.entry import File

STDIN = "-"
HUB = "hf:"
_LOG_NAME = re.compile(
    r"\.(jsonl?|ndjson|traj|log|txt|out|csv|tsv|parquet|arrow)([.-][\d-]+)?(\.(gz|zstd?|bz2|xz))?\Z|\.(gz|zstd?)\Z",
    re.IGNORECASE,
)


def _natural(path: Path) -> list[list[str]]:
    return [
        [piece.zfill(24) if piece.isdigit() else piece for piece in re.split(r"(\d+)", part)]
        for part in path.parts
    ]


def _in_folder(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.rglob("*")
        if _LOG_NAME.search(path.name)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    ]


def _names(argument: str) -> list[str]:
    if argument == STDIN or argument.startswith(HUB):
        return [argument]
    path = Path(argument).expanduser()
    if not argument or not path.exists():
        matches = [Path(match) for match in glob.glob(str(path), recursive=True) if argument]  # noqa: PTH207
    elif path.is_dir():
        matches = [path]
    else:
        return [argument]
    if not matches:
        raise InputError(
            f"No file matches the traffic path {argument!r}",
            "Check the path. A Hub dataset is written hf:OWNER/NAME.",
        )
    files = {file for match in matches for file in (_in_folder(match) if match.is_dir() else [match])}
    if not files:
        raise InputError(
            f"{argument} holds no .jsonl, .json, .log, .csv or .parquet file",
            "Pass files with other names one by one, or as a glob.",
        )
    return [str(file) for file in sorted(files, key=_natural)]


def expand(arguments: Sequence[str]) -> list[File]:
    """Every file once, under the first argument that leads to it."""
    files: dict[Path, File] = {}
    for argument in arguments:
        try:
            for name in _names(argument):
                files.setdefault(Path(name).expanduser().resolve(), File(name, argument))
        except (OSError, RuntimeError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not a valid path"
            raise InputError(
                f"Cannot read {argument}: {cause}", "Check the path and its permissions."
            ) from None
    return list(files.values())
