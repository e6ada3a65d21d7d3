"""Which blocks a step trains, and what each counts for."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from eagle_train.drafts.block.blocks import MOST_ANCHORS, drawn, to_train
from eagle_train.drafts.packing import pack
from eagle_train.records import Hyperparameters
from tests.support.blocks import DFLASH, DSPARK
from tests.support.synthetic import random_tokens, sample

METHOD = Hyperparameters(anchors=0.25, block_decay=0.7)


@pytest.mark.parametrize(
    ("rows", "count"),
    [(1, 1), (3, 1), (40, 10), (4 * MOST_ANCHORS - 4, MOST_ANCHORS - 1)]
    + [(rows, MOST_ANCHORS) for rows in (4 * MOST_ANCHORS, 4 * MOST_ANCHORS + 4, 32_000)],
)
def test_a_reply_gives_its_share_of_distinct_anchors_up_to_the_cap(rows, count):
    anchors, drafts = drawn("key", rows, 0, DSPARK, METHOD)
    assert len(anchors) == len(drafts) == count
    assert anchors[0] >= 0 and anchors[-1] < rows and (np.diff(anchors) > 0).all()


@pytest.mark.parametrize(("slots", "last"), [(2, 1), (6, 0.7**4), (8, 0.7**6), (9, 0.7**6), (16, 0.7**6)])
def test_even_one_reply_has_each_draft_in_its_share_of_blocks(slots, last):
    _, drafts = drawn("key", 4000, 0, replace(DFLASH, block_size=slots), METHOD)
    having = [(drafts > step).sum() for step in range(slots)]
    assert having == pytest.approx([*1000 * np.geomspace(1, last, slots - 1), 0], abs=1)
    assert set(drafts) == set(range(1, slots))


def test_over_many_steps_every_position_has_every_draft_in_its_share():
    seen, steps = np.zeros((8, DSPARK.block_size)), 4000
    for draw in range(steps):
        for anchor, drafts in zip(*drawn("key", 8, draw, DSPARK, METHOD), strict=True):
            seen[anchor, :drafts] += 1
    expected = steps * 0.25 * 0.7 ** np.arange(DSPARK.block_size)
    assert (abs(seen - expected) < 4 * expected**0.5).all()


def test_the_key_and_the_draw_decide_it():
    same, again, *others = (
        np.concatenate(drawn(key, 100, draw, DSPARK, METHOD)).tolist()
        for key, draw in (("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", -1))
    )
    assert same == again and same not in others


@pytest.mark.parametrize("spec", [DFLASH, DSPARK], ids=["dflash", "dspark"])
def test_a_replys_first_drafts_weigh_as_many_as_its_live_rows_and_no_label_is_a_neighbours(spec):
    lengths = 2, 3, 11, 4 * MOST_ANCHORS + 100
    batch = pack([sample(random_tokens(length + 1, length), 1) for length in lengths])
    _, labelled = to_train(batch, spec, METHOD)
    reply = torch.arange(len(lengths)).repeat_interleave(torch.tensor(batch.lengths))
    assert reply[labelled.rows].equal(reply[labelled.rows - labelled.steps])
    weights = reply[labelled.rows].bincount(labelled.weights * (labelled.steps == 0))
    assert weights.tolist() == pytest.approx(batch.lengths)
