import pytest
import torch
import transformers as hf

from eagle_train.ops.sampling import Turn, distribution, pick, pick_all
from eagle_train.records import Sampling


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        (Sampling(0.7, top_k=9), [hf.TopKLogitsWarper(9)]),
        (Sampling(0.7, top_p=0.6), [hf.TopPLogitsWarper(0.6)]),
        (Sampling(3.0, top_p=0.95), [hf.TopPLogitsWarper(0.95)]),
        (
            Sampling(1.0, top_p=0.8, top_k=30, min_p=0.02),
            [hf.MinPLogitsWarper(0.02), hf.TopKLogitsWarper(30), hf.TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_the_distribution_equals_transformers(sampling, warpers):
    logits = 2 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    want = hf.LogitsProcessorList(warpers)(None, logits[None] / sampling.temperature)[0].softmax(-1)
    torch.testing.assert_close(distribution(logits, sampling), want)


def test_draws_follow_the_distribution():
    p, generator = torch.tensor([0.5, 0.0, 0.3, 0.2]), torch.Generator().manual_seed(0)
    draws = torch.tensor([pick(p.log(), Sampling(1.0), [0], [], generator) for _ in range(4000)])
    torch.testing.assert_close(draws.bincount() / 4000, p, atol=0.02, rtol=0)


def test_penalties_count_the_tokens_that_vllm_counts():
    logits, generator = torch.tensor([3.0, 2.5, 2.0, 1.9]), torch.Generator()
    assert pick(logits, Sampling(repetition_penalty=2.0), [0], [1], generator) == 2
    assert pick(logits, Sampling(presence_penalty=2.0), [0], [1], generator) == 0
    assert pick(logits, Sampling(frequency_penalty=0.3), [3], [0], generator) == 0
    assert pick(logits, Sampling(frequency_penalty=0.3), [3], [0, 0], generator) == 1


def test_a_batch_draws_what_its_rows_draw_alone():
    logits = 3 * torch.randn(12, 500, generator=torch.Generator().manual_seed(0))
    kinds = (
        Sampling(0.0),
        Sampling(1.0),
        Sampling(2.0, top_p=0.9, presence_penalty=1.0),
        Sampling(0.7, top_k=5),
    )

    def turns():
        return [Turn(kinds[row % 4], [1], [row], torch.Generator().manual_seed(row)) for row in range(12)]

    assert pick_all(logits, turns()) == [pick(row, *turn) for row, turn in zip(logits, turns(), strict=True)]
