"""The arithmetic of training. The tests hold this against torch's count of the step itself."""

from torch import nn

from eagle_train.drafts.base import RowFlops
from eagle_train.drafts.steps.network import Network
from eagle_train.records import Hyperparameters


def weights_in(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def row_flops(head: Network, hyper: Hyperparameters, every_row: int, live_row: float) -> RowFlops:
    """From the weights that any row meets, and those that a live row meets before the output layer, in all steps.

    A weight takes 2 operations on each row that it meets, and 4 more for the gradients.
    """
    lower, output = len(head.stack) - 1, hyper.unroll * weights_in(head.lm_head)
    (heads, key_width), _, (_, value_width) = head.spec.attention_shapes
    # The backward pass makes the scores again.
    pair = heads * (8 * key_width + 6 * value_width)
    teacher = head.spec.draft_vocab_size * head.spec.target_hidden_size
    # A one-layer head computes a long context twice, and that is where prompts matter.
    row = (6 if lower else 8) * every_row
    return RowFlops(
        row=row,
        live=6 * (live_row + output) + 2 * (teacher - output * hyper.freeze_output) - row,
        row_pair=pair * lower,
        live_pair=pair * (hyper.unroll * len(head.stack) - lower),
    )
