"""Parquet and Arrow files, and Hub datasets."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from eagle_train.errors import InputError, first_line
from eagle_train.traffic.containers.paths import HUB, STDIN
from eagle_train.traffic.containers.streams import Content
from eagle_train.traffic.skips import Unusable

_PARQUET, _ARROW_FILE, _ARROW_STREAM = MAGICS = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH_ROWS, _MOST_BYTES = 128, 8 * 2**20


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key seen in its column. In arguments, those would alter the prompt."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(element) for key, element in value.items() if element is not None}
    if isinstance(value, list):
        return [_without_nulls(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _python_rows(part: Any) -> Iterator[Any]:
    """Objects take many times the room of the columns, so large rows are converted one at a time."""
    if part.nbytes - part.slice(0, 0).nbytes <= _MOST_BYTES:  # Dictionaries and views share their text.
        for row in part.to_pylist(maps_as_pydicts="strict"):
            yield {name: _without_nulls(value) for name, value in row.items()}
    elif part.num_rows == 1:
        yield Unusable("too_long")
    else:
        for at in range(part.num_rows):
            yield from _python_rows(part.slice(at, 1))


def _rows(batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    number = 0
    try:
        for batch in batches:
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for row in _python_rows(batch.slice(start, _BATCH_ROWS)):
                    number += 1
                    yield number, row
    except Exception:  # The libraries' errors may quote the data.
        yield number + 1, Unusable("damaged_file")


def _batches(file: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    magic = file.read(8)
    if magic.startswith(_PARQUET):
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        yield from parquet.iter_batches(_BATCH_ROWS, use_threads=False)
    else:
        file.seek(8 if magic.startswith(_ARROW_FILE) else 0)
        yield from pyarrow.ipc.open_stream(file)


def file_rows(name: str, data: "io.BufferedReader[Content]") -> Iterator[tuple[int, Any]]:
    path = Path(name).expanduser()
    if name != STDIN and path.is_file() and not data.raw.codec:
        with path.open("rb") as file:
            yield from _rows(_batches(file))
    else:  # Parquet is read from its end.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(data, copy)
            copy.seek(0)
            yield from _rows(_batches(copy))


def hub_rows(name: str) -> Iterator[tuple[int, Any]]:
    """`hf:OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`, streamed."""
    import datasets

    repository, config, split, *_ = *name.removeprefix(HUB).removeprefix("//datasets/").split(":"), "", ""
    repository, _, revision = repository.partition("@")
    logger = logging.getLogger("datasets")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It logs rows that it cannot parse.
    try:
        try:
            dataset = datasets.load_dataset(
                repository, config or None, split=split or "train", revision=revision or None, streaming=True
            )
        except Exception as error:
            gist = first_line(error) if type(error) is ValueError else type(error).__name__
            raise InputError(
                f"Cannot open the dataset {name}: {gist}",
                "Write it as hf:OWNER/NAME:CONFIG:SPLIT, and run `hf auth login` if it is private.",
            ) from None
        for number, row in _rows(dataset.with_format("arrow").iter(_BATCH_ROWS)):
            if isinstance(row, Unusable) and row.reason == "damaged_file":
                raise InputError(
                    f"The dataset {name} could not be read past row {number - 1}",
                    "Run the command again, or download its files and pass those.",
                )
            yield number, row
    finally:
        logger.setLevel(level)
