"""The arithmetic of training. The tests hold this against torch's count of the step itself."""

from eagle_train.drafts.attention import entry_weights
from eagle_train.drafts.base import RowFlops
from eagle_train.drafts.block.blocks import MOST_ANCHORS, draft_shares
from eagle_train.drafts.block.network import Network
from eagle_train.records import Hyperparameters


def row_flops(head: Network, hyper: Hyperparameters) -> RowFlops:
    """A weight takes 2 operations on each row that it meets, and 4 more for the gradients."""
    spec, layer = head.spec, head.stack[0]
    layers, drafts = spec.num_hidden_layers, hyper.anchors * float(draft_shares(spec, hyper).sum())
    slots = drafts + hyper.anchors * spec.idle_slots
    (heads, key_width), _, (_, value_width) = spec.attention_shapes
    entries, fusing = layers * entry_weights(layer.self_attn), head.fc.weight.numel()
    weights = sum(weight.numel() for weight in head.layers.parameters())
    output = (6 - 2 * hyper.freeze_output) * spec.hidden_size + 6 * spec.markov_rank
    # The teacher is asked anew for each draft.
    live = 6 * slots * weights + drafts * spec.draft_vocab_size * (output + 2 * spec.target_hidden_size)
    # Over a long context the forward pass runs twice, and that is where rows and pairs matter.
    pair, windowed = slots * heads * (10 * key_width + 8 * value_width), len(spec.sliding_layers)
    return RowFlops(
        row=8 * entries + 6 * fusing,
        live=live,
        live_pair=pair * windowed,
        far_pair=pair * (layers - windowed),
        most_live=MOST_ANCHORS / hyper.anchors,
    )
