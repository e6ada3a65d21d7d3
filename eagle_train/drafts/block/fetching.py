"""First weights for an attention that fetches the newest row of the context.

That row says the most about the next tokens, and unlike EAGLE-3, a block gets it only through attention. Of a
projection of rank one, the norm of a query or key leaves only the sign. So all slots get one query, and all rows of
the context one key, and their scores follow the rope alone. The block's own keys get the other sign.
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
FETCHED = 0.5
"""The size at which the row enters the residual stream. A tied embedding then still makes the anchor's slot repeat its
token at first. Six times as much mends that, but did no better after an epoch."""
MASKS = 8
"""In the regressions, the mask token has one row for so many anchors."""
SLOTS, DISTANCES, STEPS = 4, 512, 200


@torch.enable_grad()
def _query(spec: BlockSpec, width: int) -> Tensor:
    """[d]. Against a key of ones, it gives the first slots' attention to the newest row, in a context of any length."""
    rotary, slots = Rotary(spec.rope, width, latent=False), torch.arange(SLOTS)
    far = torch.logspace(
        math.log2(DISTANCES), math.log2(max(spec.max_position_embeddings, DISTANCES)), DISTANCES, 2
    )
    positions = torch.cat([-1 - torch.arange(DISTANCES), -1 - far.long(), torch.arange(spec.block_size)])
    keys = rotary(torch.where(positions < 0, 1.0, -1.0)[:, None, None].expand(-1, 1, width), positions)[:, 0]
    query = torch.ones(width, requires_grad=True)
    optimizer = torch.optim.Adam([query], 0.1)
    for _ in range(STEPS):
        queries = rotary(rms_norm(query, [width]).expand(SLOTS, 1, width), slots)[:, 0]
        fetched = (queries @ keys.T * GAIN**2 / width**0.5).log_softmax(-1)[:, 0]
        optimizer.zero_grad()
        (-fetched @ 0.5**slots).backward()
        optimizer.step()
    return rms_norm(query.detach(), [width])


def _sign(*groups: tuple[Tensor, float]) -> Tensor:
    """[H]: a linear map that gives each group's rows about its value."""
    regression = Regression(groups[0][0].shape[1], 1)
    for rows, value in groups:
        regression.add(rows, rows.new_full((len(rows), 1), value))
    return regression.solve()[:, 0].cpu()


def fetching_newest_row(
    weights: dict[str, Tensor], spec: BlockSpec, context: Tensor, anchors: Tensor, mask: Tensor
) -> dict[str, Tensor]:
    """From some normed rows of each sort. Where the values are narrower than a row, they take its main directions.

    Of the heads that share keys and values, the first does this, and the others start silent.
    """
    (n, width), (m, _), _ = spec.attention_shapes
    slots = torch.cat([anchors, mask.expand(1 + len(anchors) // MASKS, -1)])
    names = "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"
    changed = {
        name: weights[name].float() for name in (f"layers.0.self_attn.{part}.weight" for part in names)
    }
    q, k, v, o, q_norm, k_norm = changed.values()
    q.view(m, n // m, width, -1)[:, 0] += STRENGTH * _query(spec, width).outer(_sign((slots, 1)))
    k += STRENGTH * _sign((slots, -1), (context, 1))
    q_norm *= GAIN
    k_norm *= GAIN
    directions = torch.linalg.eigh(context.T @ context).eigenvectors[:, -m * width :].cpu() * FETCHED**0.5
    v[: directions.shape[1]] = directions.T
    columns = torch.arange(n * width).view(m, n // m, width)[:, 0].flatten()
    o[:, columns[: directions.shape[1]]] = directions
    return weights | {name: value.bfloat16() for name, value in changed.items()}
