"""A head's `config.json` in which one value has another type."""

import json

import pytest

from eagle_train.drafts.config import HeadConfig, design_head, read_head_config
from eagle_train.drafts.kinds import KINDS
from eagle_train.errors import InputError
from eagle_train.recipe.model import HeadSettings
from eagle_train.target.spec import read_target


def mistyped(value):
    yield from (None, "x", ["x"], {"x": 1}, 1.5)
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in mistyped(value[key]))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kind, layout)
        for kind in KINDS
        for layout in ("flat", "speculators")
        if kind != "mtp" or layout == "flat"
    ],
)
def test_it_is_read_or_refused_with_the_heads_name(target, mtp_target, tmp_path, kind, layout):
    spec, refusals = read_target(mtp_target("deepseek_v3") if kind == "mtp" else target), []
    for config in mistyped(
        HeadConfig.for_target(design_head(HeadSettings(kind=kind), spec), spec).as_json(layout)
    ):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            read = read_head_config(tmp_path, None)
            assert type(read.target) is str and read.trained_context is None and read.as_json()
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 50 and [each for each in refusals if str(tmp_path) not in each] == []
