"""Compile a function once, for batches of every size."""

from collections.abc import Callable
from typing import Any

import torch

VARIANTS = 64
"""Training and evaluation compile apart, with a sliding window and without. Past its limit, torch raises an error."""


def for_any_size(function: Callable[..., Any], backend: Any = "inductor") -> Callable[..., Any]:
    """Sizes of 0 and 1 still compile anew, so callers avoid them."""
    from torch.fx.experimental import _config as shapes

    compiled = torch.compile(function, dynamic=True, fullgraph=True, backend=backend)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, VARIANTS)

    def call(*args: Any, **kwargs: Any) -> Any:
        # By default, sizes that happen to be equal in the first call are taken to be equal in all.
        with shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call
