"""Tell that logs are as they were, without reading them."""

import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from eagle_train.traffic.containers.paths import HUB, STDIN, expand


def stamp_of(arguments: Sequence[str]) -> list[Any] | None:
    """Each file's name, size and times. None for a pipe or a Hub dataset, of which only reading tells."""
    stamps = []
    for file in expand(arguments):
        if file.name == STDIN or file.name.startswith(HUB):
            return None
        try:
            found = (path := Path(file.name).expanduser().resolve()).stat()
        except OSError:
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        stamps.append(
            [file.source, file.name, str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        )
    return stamps
