"""Files that appear whole or not at all, and JSON documents that carry a format version."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError, first_line

PARTIAL, POINTER = ".partial", ".now"


def digest(value: Any) -> str:
    """A stable name for JSON-like content. Key order counts, as it does in a chat template."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]


def sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def atomic(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a name at which to write a file, or a folder of files, that then becomes `path`."""
    partial = partial_of(path)
    remove(partial)
    try:
        yield partial
        if sync:
            _sync(partial)
        if partial.is_dir() and not partial.is_symlink():
            remove(path)
        partial.replace(path)
    finally:
        remove(partial)


def link_or_copy(source: Path, path: Path) -> None:
    """For files that are replaced but never changed in place."""
    try:
        path.hardlink_to(source)
    except OSError:
        with atomic(path) as partial:
            shutil.copyfile(source, partial)


def _point(path: Path, to: Path | str) -> None:
    with atomic(path, sync=False) as partial:
        partial.symlink_to(to)


def switch_files(folder: Path, source: Path) -> None:
    """Give a folder the files of `source` all at once, though no call replaces a folder that is in use.

    Each file becomes a link through one pointer, the pointer moves, and each link becomes a file again.
    """
    pointer, old, names = folder / POINTER, folder / ".old", [path.name for path in source.iterdir()]
    if not pointer.is_symlink():
        with atomic(old, sync=False) as partial:
            partial.mkdir()
            for name in names:
                if (folder / name).is_file():
                    link_or_copy(folder / name, partial / name)
        _point(pointer, old.name)
    for name in names:
        _point(folder / name, Path(pointer.name, name))
    _point(pointer, os.path.relpath(source, folder))
    for name in names:
        with atomic(folder / name) as partial:
            shutil.copyfile(source / name, partial)
    remove(old)
    remove(pointer)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def read_json(path: Path, fix: str) -> dict[str, Any]:
    """Read a JSON object in any of JSON's encodings. `fix` tells the user what to do if that fails."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}", fix) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}", fix) from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object", fix)
    return value


def check_version(path: Path, found: Any, supported: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise InputError(
            f"{path} has format version {found}, and this release reads up to {supported}",
            "Upgrade eagle-train, or use another folder.",
        )


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    document = read_json(path, "Restore the file, or use another folder.")
    check_version(path, document.get("version"), supported)
    return document
