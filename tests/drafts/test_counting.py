from types import SimpleNamespace

import torch

from eagle_train.acceptance import Acceptance, play_rounds
from eagle_train.assess.figures import figures
from eagle_train.drafts import vocabulary
from eagle_train.teacher.served.counters import Counters
from eagle_train.training.scoring import Scored, score
from tests.support.synthetic import sample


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


def test_no_draft_is_accepted_past_the_end_of_a_reply():
    """This head always drafts token 7. In the batch, another reply of sevens follows each."""
    head = SimpleNamespace(
        draft_ids=torch.arange(8),
        greedy_drafts=lambda batch, ks, kernel: [torch.full((k, len(batch.live)), 7) for k in ks],
    )
    samples = [sample([1, 2, *[7] * 6], 2, key="six"), sample([3, 4, *[7] * 3], 2, key="three")]
    assert {each.key: each.rounds[3] for each in score(head, samples, [3])} == {"six": [3, 1], "three": [2]}


def test_a_round_counts_at_the_position_where_it_starts():
    """Four rounds of four tokens start at 1, 5, 9 and 13. The next is at 17, which is 257 in the context."""
    result = figures([Scored("", 240, {3: [3, 3, 3, 3, 1, 0]}, [])], 3)
    for name, bound in ("by_reply_position", 16), ("by_context", 256):
        assert result[name] == [
            {"up_to": bound, "rounds": 4, "acceptance_length": 4.0},
            {"up_to": 2 * bound, "rounds": 2, "acceptance_length": 1.5},
        ]


def test_a_servers_counters_are_those_since_the_first_reading():
    before, after = Counters(Acceptance(10, (8, 5)), 23), Counters(Acceptance(14, (11, 6)), 31)
    assert after.since(before) == Counters(Acceptance(4, (3, 1)), 8)
