"""The arithmetic of training. The tests hold this against torch's count of the step itself."""

from eagle_train.drafts.attention import entry_weights
from eagle_train.drafts.base import RowFlops
from eagle_train.drafts.block.blocks import MOST_ANCHORS, draft_shares
from eagle_train.drafts.block.network import Network
from eagle_train.records import Hyperparameters


def row_flops(head: Network, hyper: Hyperparameters) -> RowFlops:
    """A weight takes 2 operations on each row that it meets, and 4 more for the gradients."""
    spec, layer = head.spec, head.stack[0]
    layers, shares = spec.num_hidden_layers, hyper.anchors * draft_shares(spec, hyper)
    drafts, idle = float(shares.sum()), hyper.anchors * spec.idle_slots
    # In the last layer, an idle slot gives only its key and value.
    passes = layers * (drafts + idle) - idle
    (heads, key_width), _, (_, value_width) = spec.attention_shapes
    entries, fusing = entry_weights(layer.self_attn), head.fc.weight.numel()
    weights = sum(weight.numel() for weight in layer.parameters())
    output = (6 - 2 * hyper.freeze_output) * spec.hidden_size + 6 * spec.markov_rank
    labels = 1 - float((1 - shares).prod())  # The share of rows that some draft needs the teacher of.
    live = 6 * (passes * weights + idle * entries)
    live += spec.draft_vocab_size * (drafts * output + 2 * labels * spec.target_hidden_size)
    # Over a long context the forward pass runs twice, and that is where rows and pairs matter.
    pair = heads * (10 * key_width + 8 * value_width)
    windowed = (drafts + idle) * len(spec.sliding_layers) - idle * (layers - 1 in spec.sliding_layers)
    return RowFlops(
        row=8 * layers * entries + 6 * fusing,
        live=live,
        live_pair=pair * windowed,
        far_pair=pair * (passes - windowed),
        most_live=MOST_ANCHORS / hyper.anchors,
    )
