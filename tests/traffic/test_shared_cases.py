"""The sample inputs that come with their right result."""

import json
import os
from pathlib import Path

import pytest

CASES = sorted(Path(os.environ.get("EAGLE_TRAIN_SHARED", "/nowhere")).glob("cases/*/expected.json"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_a_case_gives_its_expected_rows(load, path):
    expected = json.loads(path.read_text())
    found = load(path.with_name(expected["file"]))
    written = json.dumps(found.rows, ensure_ascii=False)
    assert len(found.requests) == expected["requests"]
    assert [text for text in expected["contains"] if text not in written] == []
    assert [text for text in expected["lacks"] if text in written] == []
    assert max(len(row.get("tools", ())) for row in found.rows) == (expected["tools"] or 0)
