import torch

from eagle_train.acceptance import Acceptance, play_rounds
from eagle_train.drafts import vocabulary


def test_rounds_skip_the_positions_that_they_accept():
    rounds = play_rounds([2, 3, 3, 0, 3, 9, 9, 9, 1])
    assert rounds == [2, 0, 3, 1]
    figures = Acceptance.of(rounds, 3).figures()
    assert figures == {"acceptance_length": 2.5, "per_position": [0.75, 0.5, 0.25], "rounds": 4, "k": 3}


def test_the_vocabulary_takes_the_commonest_tokens_in_id_order():
    counts = torch.tensor([0, 5, 0, 1, 9, 0])
    assert vocabulary.choose(counts, 2).tolist() == [1, 4]
    assert vocabulary.choose(counts, 4).tolist() == [0, 1, 3, 4]
    assert round(vocabulary.coverage(torch.tensor([3, 4]), counts), 3) == 0.667


def test_growth_keeps_every_old_token_and_adds_the_missing():
    counts = torch.zeros(5000, dtype=torch.long).index_fill(0, torch.tensor([4000, 4500]), 3)
    ids = vocabulary.grown(torch.tensor([4999, 3000, 4000]), counts).tolist()
    assert ids == sorted(ids) and len(ids) == 3 + 1024 and ids[-4:] == [3000, 4000, 4500, 4999]
