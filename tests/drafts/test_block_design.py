"""The sizes that a block draft gets."""

from dataclasses import replace

import pytest

from eagle_train import InputError
from eagle_train.drafts.block.design import design
from eagle_train.drafts.config import design_head
from eagle_train.recipe.model import HeadSettings
from eagle_train.target.spec import read_target
from tests.support.blocks import DFLASH


def gpus_that_can_share(heads, keys):
    """By the assertions in vLLM's attention layers."""
    return {gpus for gpus in (2, 4, 8, 16) if heads % gpus == 0 and max(keys, gpus) % min(keys, gpus) == 0}


@pytest.mark.parametrize(
    ("heads", "keys", "width", "expected"),
    [(9, 3, 64, 9), (14, 2, 64, 14), (12, 2, 128, 12), (8, 8, 128, 8), (28, 4, 128, 4), (64, 8, 64, 8)],
    ids=["smollm2-135m", "qwen2.5-0.5b", "qwen2.5-1.5b", "wide-enough", "qwen2.5-7b", "gpt-oss"],
)
def test_only_a_narrow_targets_values_are_widened_and_they_still_divide_among_its_gpus(
    target, heads, keys, width, expected
):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": keys, "head_dim": width}
    spec = design_head(
        HeadSettings(kind="dflash"), replace(read_target(target), hidden_size=heads * width, **sizes)
    )
    ours = spec.attention.num_key_value_heads
    assert gpus_that_can_share(heads, keys) <= gpus_that_can_share(spec.num_attention_heads, ours)
    assert ours == expected


def test_a_window_must_reach_past_the_block_of_a_draft_to_continue(target):
    old, spec = replace(DFLASH, block_size=20), read_target(target)
    assert design(type(old), HeadSettings(sliding_window=21), spec, old).sliding_layers == (0, 1)
    with pytest.raises(InputError, match="would see nothing") as error:
        design(type(old), HeadSettings(sliding_window=20), spec, old)
    assert "21 or more" in str(error.value)
