"""Pack samples into one prefix tree, without padding. The shift by one token happens here and nowhere else.

Row t of a sample has what a head of any kind knows at the start of a round: the target's state at t, and the
token at t + 1. Its first draft is the token at t + 2. The row is live if that token is in the reply and is not
the first, which the target's prefill gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from eagle_train.ops.devices import joined_on
from eagle_train.records import Features, common_prefix

CPU = torch.device("cpu")


@dataclass(frozen=True)
class PackedBatch:
    keys: list[str]
    lengths: list[int]
    """Each sample's live rows. They lie together, in this order."""
    tokens: Tensor
    """[N]."""
    aux: Tensor
    """[N, A * Ht]."""
    positions: Tensor
    """[N]."""
    ends: Tensor
    """[N], see `Visibility`."""
    live: Tensor
    """[R] indices of rows."""
    labels: Tensor
    """[R] the token that each live row predicts at step 0. At step j it predicts that of j rows later."""
    remaining: Tensor
    """[R] for how many steps the row has a label."""
    top_ids: Tensor
    """[R, K]."""
    top_logprobs: Tensor
    """[R, K]. Minus infinity on rows that have a final state."""
    final: Tensor | None
    """[R, Ht]."""
    log_norm: Tensor | None
    """[R]. Infinite on rows that have no final state."""
    sparse: bool
    """Some row has only its top tokens for a teacher."""
    draw: int = 0
    """Seeds what a head draws at random in training. All of a step's micro-batches have the same."""

    def has_label(self, steps: int) -> Tensor:
        """[S, R] bool, by starting row."""
        return self.remaining > torch.arange(steps, device=self.remaining.device)[:, None]

    def to(self, device: torch.device) -> "PackedBatch":
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        moved = {name: joined_on(device, [x]) for name, x in tensors.items() if x.device.type != device.type}
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True)
class BatchShape:
    """The live rows of a packed batch, and all its rows."""

    live: int
    total: int
    alone: bool = False
    """The live rows are those of one reply."""


def _teacher_rows(samples: Sequence[Features]) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    width = max(sample.top_ids.shape[1] for sample in samples)
    like = next((sample.final for sample in samples if sample.final is not None), None)
    ids, logprobs, finals, norms = [], [], [], []
    for sample in samples:
        rows, spare = len(sample.top_ids) - 1, (0, width - sample.top_ids.shape[1])
        ids.append(pad(sample.top_ids[1:], spare))
        logprobs.append(pad(sample.top_logprobs[1:], spare, value=-torch.inf))
        if sample.final is not None and sample.log_norm is not None:
            logprobs[-1] = torch.full_like(logprobs[-1], -torch.inf)
            finals.append(sample.final[1:])
            norms.append(sample.log_norm[1:])
        elif like is not None:
            finals.append(like.new_zeros(rows, like.shape[1]))
            norms.append(torch.full((rows,), torch.inf))
    final, log_norm = (torch.cat(finals), torch.cat(norms)) if finals else (None, None)
    return torch.cat(ids), torch.cat(logprobs), final, log_norm


def pack(samples: Sequence[Features], device: torch.device = CPU) -> PackedBatch:
    """Each sample needs a reply of at least two tokens. A row is shared only if its next token is too."""
    samples = sorted(samples, key=lambda sample: sample.tokens.tolist())
    tokens, aux, positions, live, closed = [], [], [], [], []
    path = previous = torch.empty(0, dtype=torch.long)
    total = 0
    for sample in samples:
        rows = len(sample.tokens) - 2
        shared = max(0, min(common_prefix(previous, sample.tokens) - 1, len(path), rows))
        closed.append((path[shared:], total))
        path = torch.cat([path[:shared], torch.arange(total, total + rows - shared)])
        tokens.append(sample.tokens[shared + 1 : rows + 1])
        aux += sample.aux_rows(shared, rows)
        positions.append(torch.arange(shared, rows))
        live.append(path[sample.prompt_length - 1 :])
        previous, total = sample.tokens, total + rows - shared
    ends = torch.full((total,), total)
    for nodes, end in closed:
        ends[nodes] = end
    top_ids, top_logprobs, final, log_norm = _teacher_rows(samples)
    return PackedBatch(
        keys=[sample.key for sample in samples],
        lengths=[len(rows) for rows in live],
        tokens=torch.cat(tokens),
        aux=joined_on(device, aux),
        positions=torch.cat(positions),
        ends=ends,
        live=torch.cat(live),
        labels=torch.cat([sample.tokens[sample.prompt_length + 1 :] for sample in samples]),
        remaining=torch.cat([torch.arange(len(rows), 0, -1) for rows in live]),
        top_ids=top_ids,
        top_logprobs=top_logprobs,
        final=final,
        log_norm=log_norm,
        sparse=any(sample.final is None for sample in samples),
    ).to(device)
