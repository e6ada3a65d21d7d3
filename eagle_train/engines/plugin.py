"""Our files for vLLM, and a command line that brings them to a machine which has nothing else of ours."""

import base64
import gzip
import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

CONNECTOR_FOLDER = Path(__file__).parents[1] / "teacher" / "plugin"
"""Users' own servers have this path in their PYTHONPATH, so it must not move."""
CONNECTOR, FLIGHT = "eagle_train_connector", "eagle_train_flight"
DOOR, SWAP = "eagle_train_door", "eagle_train_swap"
UNPACK = (
    'plugin=$(mktemp -d) && echo "$0" | base64 -d | tar -xzm -C "$plugin" && '
    'export PYTHONPATH="$plugin${PYTHONPATH:+:$PYTHONPATH}" && exec "$@"'
)


def carrying(modules: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """A command that unpacks these modules into a private folder and becomes `arguments`. Flags may be appended."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for module in modules:
            text, member = (CONNECTOR_FOLDER / f"{module}.py").read_bytes(), tarfile.TarInfo(f"{module}.py")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    return [
        "sh",
        "-c",
        UNPACK,
        base64.b64encode(gzip.compress(packed.getvalue(), mtime=0)).decode(),
        *arguments,
    ]
