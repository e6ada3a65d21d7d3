"""Draw a token as vLLM would: penalties, temperature, min-p, top-k, then top-p."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eagle_train.records import Sampling

LIKELY_NUCLEUS = 256


class Turn(NamedTuple):
    """A reply that is due its next token."""

    sampling: Sampling
    prompt: Sequence[int]
    reply: Sequence[int]
    generator: torch.Generator


def _penalised(logits: Tensor, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int]) -> Tensor:
    if (penalty := sampling.repetition_penalty) not in (None, 1.0):
        seen = torch.tensor(list({*prompt, *reply}), device=logits.device)
        logits = logits.index_put(
            (seen,), torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        )
    if reply and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(list(Counter(reply).items()), device=logits.device).T
        cost = (sampling.presence_penalty or 0.0) + (sampling.frequency_penalty or 0.0) * counts
        logits = logits.index_put((seen,), logits[seen] - cost)
    return logits


def _nucleus_floor(p: Tensor, top_p: float) -> Tensor:
    """The least probability inside the nucleus. A whole sort is rarely needed to find it."""
    needed = top_p * p.sum(-1, keepdim=True)
    ranked = p.topk(min(LIKELY_NUCLEUS, p.shape[-1])).values
    if (ranked.sum(-1, keepdim=True) < needed).any():
        ranked = p.sort(descending=True).values
    return ranked.gather(-1, (ranked.cumsum(-1)[..., :-1] < needed).sum(-1, keepdim=True))


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[..., V] probabilities for a positive temperature."""
    p = (logits / (sampling.temperature or 1.0)).softmax(-1)
    if sampling.min_p:
        p = p * (p >= sampling.min_p * p.amax(-1, keepdim=True))
    if sampling.top_k and 0 < sampling.top_k < p.shape[-1]:
        p = p * (p >= p.topk(sampling.top_k).values[..., -1:])
    if sampling.top_p is not None and sampling.top_p < 1:
        p = p * (p >= _nucleus_floor(p, sampling.top_p))
    return p / p.sum(-1, keepdim=True)


def next_distribution(
    logits: Tensor, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int]
) -> Tensor:
    """As `distribution`, after the penalties."""
    return distribution(_penalised(logits.float(), sampling, prompt, reply), sampling)


def _drawn(weights: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """An index for each row, on its device. The generators are on the CPU, so a seed means the same everywhere."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    chances = torch.stack([torch.rand(1, dtype=torch.float64, generator=each) for each in generators])
    points = chances.to(weights.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp(max=weights.shape[1] - 1)


def draw(weights: Tensor, generator: torch.Generator) -> int:
    """An index, with a chance in proportion to its weight."""
    return int(_drawn(weights[None], [generator]))


def pick_all(logits: Tensor, turns: Sequence[Turn]) -> list[int]:
    """The next token of each row of [rows, V] logits. Rows with equal settings are drawn together."""
    alike = defaultdict(list)
    for row, turn in enumerate(turns):
        alike[replace(turn.sampling, stop=None)].append(row)
    tokens = torch.empty(len(turns), dtype=torch.long, device=logits.device)
    for sampling, rows in alike.items():
        own = torch.stack([_penalised(logits[row].float(), *turns[row][:3]) for row in rows])
        tokens[rows] = (
            _drawn(distribution(own, sampling), [turns[row].generator for row in rows])
            if sampling.temperature
            else own.argmax(-1)
        )
    return tokens.tolist()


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
