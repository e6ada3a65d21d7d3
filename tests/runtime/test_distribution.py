"""Sampled output follows the target's distribution, and the test can tell when it does not."""

from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from eagle_train.ops.sampling import draw, next_distribution
from eagle_train.records import Sampling
from eagle_train.runtime.speculate import Drafting, Generation, correct, speculate
from tests.support import tiny

DRAWS, TOKENS = 400, 3
CRITICAL = dict(enumerate([10.8, 13.8, 16.3, 18.5, 20.5, 22.5, 24.3], 1))
"""Chi-square at p = 0.001, by degrees of freedom."""
WAYS = {"chain": Drafting(2), "tree": Drafting(2, tree=6), "probabilistic": Drafting(2, rule="probabilistic")}


@pytest.fixture(scope="module")
def expected(target, prompts):
    """Every reply's exact chance, by transformers' own warpers."""
    model, chances = tiny.load(target), {(): 1.0}
    for _ in range(TOKENS):
        shorter, chances = chances, {}
        for reply, chance in shorter.items():
            logits = tiny.plain_states(model, prompts[0] + list(reply), [1])[2][-1:]
            for warp in TemperatureLogitsWarper(0.7), TopKLogitsWarper(3), TopPLogitsWarper(0.6):
                logits = warp(None, logits)
            p = logits[0].softmax(-1)
            chances |= {(*reply, int(token)): chance * float(p[token]) for token in p.nonzero()}
    return chances


def fits(loaded, prompt, how, expected):
    batch = [Generation(prompt, Sampling(0.7, 0.6, 3, max_tokens=TOKENS, seed=seed)) for seed in range(DRAWS)]
    speculate(*loaded, batch, how, lambda reply: False)
    counts = Counter(tuple(made.reply) for made in batch)
    assert any(sum(made.rounds) for made in batch) and len(expected) > 2
    chi_square = sum((counts[reply] - DRAWS * p) ** 2 / (DRAWS * p) for reply, p in expected.items())
    return set(counts) <= set(expected) and chi_square < CRITICAL[len(expected) - 1]


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_sampled_output_follows_the_targets_distribution(loaded, prompts, expected, how):
    assert fits(loaded, prompts[0], how, expected)


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("trained", ["eagle3"], indirect=True)
def test_it_does_not_once_any_possible_draft_is_accepted(loaded, prompts, expected, how, monkeypatch):
    """The broken rule gives only replies that the target could give, so only their frequencies betray it."""

    def lenient(tree, logits, made, generator):
        node = 0
        while node is not None:
            p = next_distribution(logits[node], made.sampling, made.prompt, made.reply)
            children = [
                at for at, parent in enumerate(tree.parents) if parent == node and p[tree.tokens[at]] > 0
            ]
            node = children[0] if children else None
            yield (draw(p, generator) if node is None else tree.tokens[node]), node

    monkeypatch.setattr("eagle_train.runtime.speculate.walk", lenient)
    assert not fits(loaded, prompts[0], how, expected)


def test_the_probabilistic_rule_gives_p_and_accepts_the_overlap():
    p, q = torch.tensor([0.5, 0.3, 0.2, 0.0]), torch.tensor([0.1, 0.6, 0.0, 0.3])
    generator = torch.Generator().manual_seed(0)
    proposed = torch.multinomial(q, 5000, replacement=True, generator=generator)
    given = torch.tensor([correct(int(draft), p, q, generator) for draft in proposed])
    torch.testing.assert_close(given.bincount(minlength=4) / 5000, p, atol=0.02, rtol=0)
    assert float((given == proposed).float().mean()) == pytest.approx(0.4, abs=0.02)
