"""First weights for an attention that fetches the newest row of the context.

That row says the most about the next tokens, and unlike EAGLE-3, a block gets it only through attention. Of a
projection of rank one, the norm of a query or key leaves only the sign. So all slots get one query, and all rows of
the context one key, and their scores follow the rope alone. The block's own keys get the other sign.

The first draft needs the anchor's token too, and half the heads fetch that. Even in the anchor's own slot, its embedding
will not do: left strong enough to be read, a tied one makes the draft repeat its token.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from eagle_train.drafts.block.spec import BlockSpec
from eagle_train.drafts.start import Regression
from eagle_train.ops.rope import Rotary

GAIN = 2.5
"""Of the query and key norms, which sets how sharp the attention is."""
STRENGTH = 6.0
"""Of the part of rank one. The random part, which stays so that there is something to learn from, has about 0.6."""
SIZE = 4.0
"""At which the row enters the residual stream. It drowns the embedding, and a larger stream steadies the first steps."""
MASKS = 8
"""In the regressions, the mask token has one row for so many anchors."""
SLOTS, DISTANCES, STEPS = 4, 512, 200


def anchor_heads(spec: BlockSpec) -> int:
    """How many of the key heads fetch the anchor."""
    return 0 if spec.latent else spec.attention_shapes[1][0] // 2


@torch.enable_grad()
def _query(spec: BlockSpec, width: int, *, of_anchor: bool) -> Tensor:
    """[d]. It turns the first drafts to the newest row, or to the anchor and earlier slots, in a context of any length.

    The keys of that sort are ones, and the others minus ones. Of the earlier slots each gets half of what the next
    one gets, so how much a slot has of the anchor also tells it its place.
    """
    rotary, steps = Rotary(spec.rope, width, latent=False), torch.arange(SLOTS)
    far = torch.logspace(
        math.log2(DISTANCES), math.log2(max(spec.max_position_embeddings, DISTANCES)), DISTANCES, 2
    )
    positions = torch.cat([-1 - torch.arange(DISTANCES), -1 - far.long(), torch.arange(spec.block_size)])
    slots, ones = steps + spec.idle_slots, (positions >= 0) == of_anchor
    keys = rotary(torch.where(ones, 1.0, -1.0)[:, None, None].expand(-1, 1, width), positions)[:, 0]
    seen = (
        ones & (positions < slots[:, None].clamp(min=1)) if of_anchor else (positions == -1).expand(SLOTS, -1)
    )
    wanted = (positions * math.log(2)).masked_fill(~seen, -torch.inf).softmax(-1)
    query = torch.ones(width, requires_grad=True)
    optimizer = torch.optim.Adam([query], 0.1)
    for _ in range(STEPS):
        queries = rotary(rms_norm(query, [width]).expand(SLOTS, 1, width), slots)[:, 0]
        fetched = ((queries @ keys.T * GAIN**2 / width**0.5).log_softmax(-1) * wanted).sum(-1)
        optimizer.zero_grad()
        (-fetched @ 0.5**steps).backward()
        optimizer.step()
    return rms_norm(query.detach(), [width])


def _sign(*groups: tuple[Tensor, float]) -> Tensor:
    """[H]: a linear map that gives each group's rows about its value."""
    regression = Regression(groups[0][0].shape[1], 1)
    for rows, value in groups:
        regression.add(rows, rows.new_full((len(rows), 1), value))
    return regression.solve()[:, 0].cpu()


def fetching_newest_row(
    weights: dict[str, Tensor],
    spec: BlockSpec,
    context: Tensor,
    anchors: Tensor,
    mask: Tensor,
    to_state: Tensor,
) -> dict[str, Tensor]:
    """From some normed rows of each sort. Where the values are narrower than a row, they take its main directions.

    Of the heads that share keys and values, the first does this, and the others start silent. `to_state` [H, H] turns an
    anchor into what it adds to the newest row.
    """
    (n, width), (m, _), _ = spec.attention_shapes
    masks = mask.expand(1 + len(anchors) // MASKS, -1)
    slots, split = torch.cat([anchors, masks]), m - anchor_heads(spec)
    names = "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"
    changed = {
        name: weights[name].float() for name in (f"layers.0.self_attn.{part}.weight" for part in names)
    }
    q, k, v, o, q_norm, k_norm = changed.values()
    q_norm *= GAIN
    k_norm *= GAIN
    q, k, v = q.view(m, n // m, width, -1)[:, 0], k.view(m, width, -1), v.view(m, width, -1)
    columns, any_slot = torch.arange(n * width).view(m, n // m, width)[:, 0], _sign((slots, 1))
    in_context = _sign((slots, -1), (context, 1))

    def fetch(heads: slice, rows: Tensor, *, of_anchor: bool) -> None:
        q[heads] += STRENGTH * _query(spec, width, of_anchor=of_anchor).outer(any_slot)
        k[heads] += STRENGTH * (-in_context if of_anchor else in_context)
        values = v[heads].flatten(0, 1)
        directions = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -len(values) :].cpu() * SIZE**0.5
        values[: directions.shape[1]] = directions.T
        o[:, columns[heads].flatten()[: directions.shape[1]]] = (
            to_state.cpu().T @ directions if of_anchor else directions
        )

    fetch(slice(split), context, of_anchor=False)
    if split < m:
        fetch(slice(split, m), anchors, of_anchor=True)
    return weights | {name: value.bfloat16() for name, value in changed.items()}
