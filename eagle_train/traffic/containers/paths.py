"""From traffic arguments to files."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from eagle_train.errors import InputError
from eagle_train.traffic.entry import File

STDIN = "-"
HUB = "hf:"
LOG_NAME = re.compile(
    r"\.(jsonl?|ndjson|traj|log|txt|out|csv|tsv|parquet|arrow)([.-]\d[\w:.+-]*?)?(\.(gz|zstd?|bz2|xz))?\Z|\.(gz|zstd?)\Z",
    re.IGNORECASE,
)


def is_read(file: File) -> bool:
    """Of the files in a folder, those without an extension are tried, and those with another are only counted."""
    return not (file.in_folder and Path(file.name).suffix) or bool(LOG_NAME.search(file.name))


def _natural(path: Path) -> list[list[str]]:
    return [
        [piece.zfill(24) if piece.isdigit() else piece for piece in re.split(r"(\d+)", part)]
        for part in path.parts
    ]


def _in_folder(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts) and path.is_file()
    ]


def _files(argument: str) -> list[File]:
    if argument == STDIN or argument.startswith(HUB):
        return [File(argument, argument)]
    path = Path(argument).expanduser()
    if not argument or not path.exists():
        matches = [Path(match) for match in glob.glob(str(path), recursive=True) if argument]  # noqa: PTH207
    elif path.is_dir():
        matches = [path]
    else:
        return [File(argument, argument)]
    if not matches:
        raise InputError(
            f"No file matches the traffic path {argument!r}",
            "Check the path. A Hub dataset is written hf:OWNER/NAME.",
        )
    files = {file: True for match in matches if match.is_dir() for file in _in_folder(match)}
    files |= {match: False for match in matches if not match.is_dir()}
    return [File(str(file), argument, files[file]) for file in sorted(files, key=_natural)]


def expand(arguments: Sequence[str]) -> list[File]:
    """Every file once, under the first argument that leads to it."""
    files: dict[Path, File] = {}
    for argument in arguments:
        try:
            for file in _files(argument):
                if not is_read(files.setdefault(path := Path(file.name).expanduser().resolve(), file)):
                    files[path] = file
        except (OSError, RuntimeError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not a valid path"
            raise InputError(
                f"Cannot read {argument}: {cause}", "Check the path and its permissions."
            ) from None
    return list(files.values())
