"""Draw a token as vLLM would: penalties, temperature, min-p, top-k, then top-p."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle_train.records import Sampling

LIKELY_NUCLEUS = 256


def _penalised(logits: Tensor, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
    if (penalty := sampling.repetition_penalty) not in (None, 1.0):
        seen = torch.tensor([*prompt, *reply], device=logits.device).unique()
        logits = logits.index_put(
            (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        )
    if reply and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(reply, device=logits.device).unique(return_counts=True)
        cost = (sampling.presence_penalty or 0.0) + (sampling.frequency_penalty or 0.0) * counts
        logits = logits.index_put((seen,), logits[seen] - cost)
    return logits


def _nucleus_floor(p: Tensor, top_p: float) -> Tensor:
    """The least probability inside the nucleus. A whole sort is rarely needed to find it."""
    needed = top_p * p.sum()
    ranked = p.topk(min(LIKELY_NUCLEUS, len(p))).values
    if ranked.sum() < needed:
        ranked = p.sort(descending=True).values
    return ranked[(ranked.cumsum(0)[:-1] < needed).sum()]


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[V] probabilities for a positive temperature."""
    p = (logits / (sampling.temperature or 1.0)).softmax(-1)
    if sampling.min_p:
        p = p * (p >= sampling.min_p * p.max())
    if sampling.top_k and 0 < sampling.top_k < len(p):
        p = p * (p >= p.topk(sampling.top_k).values[-1])
    if sampling.top_p is not None and sampling.top_p < 1:
        p = p * (p >= _nucleus_floor(p, sampling.top_p))
    return p / p.sum()


def next_distribution(
    logits: Tensor, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int]
) -> Tensor:
    """As `distribution`, after the penalties."""
    return distribution(_penalised(logits.float(), sampling, prompt, reply), sampling)


def draw(weights: Tensor, generator: torch.Generator) -> int:
    """An index, with a chance in proportion to its weight. `generator` is on the CPU."""
    cumulative = weights.cpu().double().cumsum(0)
    point = torch.rand((), dtype=torch.float64, generator=generator) * cumulative[-1]
    return min(int(torch.searchsorted(cumulative, point, right=True)), len(cumulative) - 1)


def pick(
    logits: Tensor,
    sampling: Sampling,
    prompt: Sequence[int],
    reply: Sequence[int],
    generator: torch.Generator,
) -> int:
    """The next token after `prompt` and `reply`, from its [V] logits."""
    if not sampling.temperature:
        return int(_penalised(logits.float(), sampling, prompt, reply).argmax())
    return draw(next_distribution(logits, sampling, prompt, reply), generator)
