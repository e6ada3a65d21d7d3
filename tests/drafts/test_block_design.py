"""The sizes that a block draft gets."""

from dataclasses import replace

import pytest

from eagle_train.drafts.config import design_head
from eagle_train.recipe.model import HeadSettings
from eagle_train.target.spec import read_target


def gpus_that_can_share(heads, keys):
    """By the assertions in vLLM's attention layers."""
    return {gpus for gpus in (2, 4, 8, 16) if heads % gpus == 0 and max(keys, gpus) % min(keys, gpus) == 0}


@pytest.mark.parametrize(
    ("heads", "keys", "width", "expected"),
    [(28, 4, 128, 4), (36, 4, 128, 4), (9, 3, 64, 9), (64, 8, 64, 16), (32, 4, 128, 8), (32, 32, 128, 32)],
    ids=["qwen2.5-7b", "starcoder2-7b", "smollm2-135m", "gpt-oss", "qwen3-30b-a3b", "llama-2-7b"],
)
def test_wider_values_still_divide_among_the_targets_gpus(target, heads, keys, width, expected):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": keys, "head_dim": width}
    spec = design_head(
        HeadSettings(kind="dflash"), replace(read_target(target), hidden_size=heads * width, **sizes)
    )
    ours = spec.attention.num_key_value_heads
    assert gpus_that_can_share(heads, keys) <= gpus_that_can_share(spec.num_attention_heads, ours)
    assert ours == expected
