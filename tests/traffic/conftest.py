import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from eagle_train.recipe.traffic import TrafficSettings
from eagle_train.traffic import open_traffic


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("EAGLE_TRAIN_SHARED"):
        pytest.skip("EAGLE_TRAIN_SHARED does not name the folder of sample logs")
    return Path(os.environ["EAGLE_TRAIN_SHARED"])


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Read sources, each a path, a file's text or bytes, or a list of rows to write as JSONL."""

    def as_path(source, name):
        if isinstance(source, Path):
            return source
        if isinstance(source, list):
            source = "".join(json.dumps(row) + "\n" for row in source)
        path = folder / name
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        return path

    def load(*sources, suffix=".jsonl", hold_out=False, **settings):
        paths = [str(as_path(source, f"{number}{suffix}")) for number, source in enumerate(sources)]
        with open_traffic(paths, TrafficSettings(**settings), hold_out=hold_out) as traffic:
            requests, rows, summary = list(traffic.requests()), list(traffic.rows()), traffic.summary
            assert requests == list(traffic.requests())
        assert len({request.key for request in requests}) == len(requests) == summary["requests"]
        return SimpleNamespace(
            requests=requests,
            rows=rows,
            summary=summary,
            skipped=summary["skipped"],
            lines={
                reason: [place["line"] for place in detail["places"]]
                for reason, detail in summary["skipped_rows"].items()
            },
            texts=[[message["content"] for message in row["messages"]] for row in rows],
            prompts=[[message["content"] for message in request.messages] for request in requests],
        )

    folder = tmp_path_factory.mktemp("traffic")
    return load


@pytest.fixture(scope="session")
def chat():
    """A chat row whose texts alternate between the user and the assistant."""

    def chat(*texts, **fields):
        roles = "user", "assistant"
        return {
            "messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)],
            **fields,
        }

    return chat
