"""A block draft's cached drafter, against the dense oracle."""

import pytest
import torch

from tests.support.blocks import DFLASH, DSPARK, MIXED, random_block_head
from tests.support.dense_blocks import DenseBlocks
from tests.support.synthetic import LATENT, random_tokens, sample

VARIANTS = {
    "dflash": (DFLASH, {}),
    "own-mask": (DFLASH, MIXED | {"own_mask": True}),
    "dspark": (DSPARK, MIXED),
    "idle-anchor": (DSPARK, {"sample_from_anchor": False}),
    "mla": (DSPARK, LATENT),
}


def made(name, length, **changes):
    head, tokens = (
        random_block_head(VARIANTS[name][0], **VARIANTS[name][1], **changes),
        random_tokens(length, 0),
    )
    tokens[9] = head.spec.mask_token_id
    aux = torch.cat(sample(tokens, 1).aux)
    return head, tokens, aux, DenseBlocks(head, torch.tensor(tokens), aux)


@pytest.mark.parametrize("k", [1, 4, 7])
@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_a_chain_is_the_start_of_the_whole_block(name, k):
    """On both sides of the window. Near a reply's limit fewer drafts are asked for, and the block keeps its size."""
    head, tokens, aux, dense = made(name, 42)
    drafter, seen = head.drafter(k), 0
    for at, depth in (9, k), (10, k), (14, 1), (17, k), (18, k), (41, min(k, 2)):
        drafts = drafter.chain(aux[seen:at], tokens[seen + 1 : at + 1], depth, None, None)
        assert drafts.tokens == [tokens[at], *dense.drafts(at, k)[:depth]]
        seen = at


@pytest.mark.parametrize("name", ["dflash", "dspark"])
@torch.no_grad()
def test_a_sampled_draft_names_the_distribution_that_it_came_from(name):
    head, tokens, aux, dense = made(name, 12)
    drafts = head.drafter(4).chain(aux, tokens[1:], 4, 2.0, torch.Generator().manual_seed(0))
    assert drafts.tokens[1:] != dense.drafts(11, 4)
    for step, state in enumerate(dense.states(11, 4)):
        expected = (dense.logits(state, drafts.tokens[step]) / 2).softmax(-1).float()
        torch.testing.assert_close(drafts.drawn_from[step][head.draft_ids], expected)


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_the_tree_holds_the_likeliest_paths(name):
    """The best of all 5 + 25 + 125 paths."""
    head, tokens, aux, dense = made(name, 25, draft_vocab_size=5)
    ids, scores = head.draft_ids.tolist(), {(): 0.0}
    for depth, state in enumerate(dense.states(24, 3)):
        for path in [path for path in scores if len(path) == depth]:
            logits = dense.logits(state, [*tokens, *path][-1]).log_softmax(-1)
            scores |= {(*path, i): scores[path] + float(p) for i, p in zip(ids, logits, strict=True)}
    tree, paths = head.drafter(3).tree(aux, tokens[1:], 3, 8), [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    assert set(paths) == set(sorted(scores, key=scores.get, reverse=True)[:9]) and max(map(len, paths)) > 1
