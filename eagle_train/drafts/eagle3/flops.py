"""The arithmetic of training. The tests hold this against torch's count of the step itself."""

from torch import nn

from eagle_train.drafts.attention import entry_weights
from eagle_train.drafts.base import RowFlops
from eagle_train.drafts.eagle3.network import Network
from eagle_train.records import Hyperparameters


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def row_flops(head: Network, hyper: Hyperparameters) -> RowFlops:
    """A weight takes 2 operations on each row that it meets, and 4 more for the gradients."""
    *lower, last = head.stack
    (heads, key_width), _, (_, value_width) = head.spec.attention_shapes
    # The backward pass makes the scores again.
    pair = heads * (8 * key_width + 6 * value_width)
    every_row = _weights(head.fc) + sum(map(_weights, lower)) + entry_weights(last.self_attn)
    steps = hyper.unroll * (_weights(head.layers) + _weights(head.lm_head)) + _weights(head.fc)
    teacher = head.spec.draft_vocab_size * head.spec.target_hidden_size
    frozen = hyper.unroll * _weights(head.lm_head) * hyper.freeze_output
    # A one-layer head computes a long context twice, and that is where prompts matter.
    row = (6 if lower else 8) * every_row
    return RowFlops(
        row=row,
        live=6 * steps + 2 * (teacher - frozen) - row,
        row_pair=pair * len(lower),
        live_pair=pair * (hyper.unroll * len(head.stack) - len(lower)),
    )
