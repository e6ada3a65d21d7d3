"""A head of any kind, as training, scoring and the runtime know it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from eagle_train.drafts.packing import BatchShape, PackedBatch
from eagle_train.ops.attention import Attention
from eagle_train.ops.loss import RowLoss, TargetsOf
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import GroupedSpec, Hyperparameters, LatentSpec

NORM_BYTES = 8
"""For `step_bytes`: a norm keeps each value's input and output for its gradient, in float32."""


@dataclass(frozen=True)
class HeadSpec:
    """All that defines a head, apart from its weights. Fields carry their names in `config.json`, where they have one."""

    kind: ClassVar[str]
    """As `head.kind` and vLLM's `method` name it."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    attention: GroupedSpec | LatentSpec
    rope: RopeSpec
    max_position_embeddings: int
    vocab_size: int
    draft_vocab_size: int
    target_hidden_size: int
    aux_layers: tuple[int, ...]
    """The states that it reads on every row, ascending. Id i is the target's residual stream after i layers, as
    vLLM counts. So the last id is the final state, before the final norm."""
    rms_norm_eps: float = 1e-6
    num_hidden_layers: int = 1
    sliding_window: int | None = None

    @property
    def latent(self) -> bool:
        return isinstance(self.attention, LatentSpec)

    @property
    def drafts(self) -> int | None:
        """The largest k that it is trained for. None if its drafts are made one by one, and so do not depend on k."""
        return None

    @property
    def exact_context(self) -> int | None:
        """Past this many tokens, our arithmetic is not the engines'. None if it always is."""
        return None

    @property
    def aux_width(self) -> int:
        return len(self.aux_layers) * self.target_hidden_size

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window

    @property
    def windows(self) -> list[int | None]:
        """Each layer's."""
        return [self.window_of(layer) for layer in range(self.num_hidden_layers)]

    @property
    def attention_shapes(self) -> list[tuple[int, int]]:
        """(heads, width) of the queries, the keys and the values."""
        n, shape = self.num_attention_heads, self.attention
        if isinstance(shape, GroupedSpec):
            keys = shape.num_key_value_heads, shape.head_dim
            return [(n, shape.head_dim), keys, keys]
        keys = n, shape.qk_nope_head_dim + shape.qk_rope_head_dim
        return [keys, keys, (n, shape.v_head_dim)]


@dataclass(frozen=True)
class Drafts:
    """A tree, of which a chain is the simplest kind. Node 0 is the reply's last token; parents come first."""

    tokens: list[int]
    parents: list[int]
    drawn_from: dict[int, Tensor] = field(default_factory=dict)
    """In a chain that was sampled: the [V] distribution from which each node's child came."""

    def lineage(self) -> Tensor:
        """[nodes, nodes] bool: each node's ancestors and itself."""
        seen = torch.eye(len(self.tokens), dtype=torch.bool)
        for node, parent in enumerate(self.parents[1:], 1):
            seen[node] |= seen[parent]
        return seen


@dataclass(frozen=True)
class RowFlops:
    """The arithmetic of training, forward and backward. It is linear in a micro-batch's rows and pairs."""

    row: float
    """For any row, shared or not."""
    live: float
    """For a live row, beyond that."""
    row_pair: float = 0.0
    """For any row, and each row that it attends to."""
    live_pair: float = 0.0
    """For a live row, and each row that it attends to."""
    far_pair: float = 0.0
    """For a live row, and each row before it, in layers that do not keep to the head's window."""
    most_live: float = math.inf
    """A reply's live rows cost no more than this many would."""


class Drafter(Protocol):
    """A head at work on one reply. Each call first takes in the target's states for newly accepted positions,
    and the token that follows each."""

    def chain(
        self,
        aux: Tensor,
        following: list[int],
        depth: int,
        temperature: float | None,
        generator: torch.Generator,
    ) -> Drafts:
        """Greedy drafts, or with a temperature, sampled ones."""

    def tree(self, aux: Tensor, following: list[int], depth: int, size: int) -> Drafts: ...


class Head(nn.Module, ABC):
    """Its parameters bear their names in the exported file."""

    embedding: Tensor
    """[V, H], frozen: SGLang would swap in the target's anyway."""
    draft_ids: Tensor
    """[Vd] the target id of each output row."""
    lm_head: nn.Linear
    recomputes_attention = False
    """Whether its backward pass may call the kernel again. The check at start-up then does so too."""

    def __init__(self, spec: HeadSpec, embedding: Tensor, draft_ids: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("embedding", embedding, persistent=False)
        self.register_buffer("draft_ids", draft_ids, persistent=False)

    @classmethod
    def on_meta(cls, spec: HeadSpec) -> Self:
        """Without storage, to read names and shapes from."""
        with torch.device("meta"):
            return cls(
                spec, torch.empty(spec.vocab_size, spec.hidden_size), torch.empty(spec.draft_vocab_size)
            )

    @classmethod
    def around(
        cls, spec: HeadSpec, weights: Mapping[str, Tensor], embedding: Tensor, draft_ids: Tensor
    ) -> Self:
        """It shares these tensors, until it is moved."""
        head = cls.on_meta(spec)
        head.load_state_dict(weights, assign=True)
        head.embedding, head.draft_ids = embedding, draft_ids
        return head

    def inner(self) -> dict[str, nn.Parameter]:
        """The parameters that do not have a row for each token. Muon takes the matrices among them."""
        return {name: weight for name, weight in self.named_parameters() if weight is not self.lm_head.weight}

    def trained(self, hyper: Hyperparameters) -> dict[str, nn.Parameter]:
        """The parameters that training changes."""
        frozen = self.lm_head.weight if hyper.freeze_output else None
        return {name: weight for name, weight in self.named_parameters() if weight is not frozen}

    def loss_steps(self, hyper: Hyperparameters) -> int:
        """The S of the states that it gives `fused_loss`, for the check at start-up."""
        return hyper.unroll

    @abstractmethod
    def loss(
        self,
        batch: PackedBatch,
        targets_of: TargetsOf,
        hyper: Hyperparameters,
        kernel: Attention,
        row_loss: RowLoss,
    ) -> tuple[Tensor, Tensor]:
        """The loss, summed over rows; and [2, S]: at each draft position, the drafts that are right, and all."""

    @abstractmethod
    def greedy_drafts(self, batch: PackedBatch, ks: Sequence[int], kernel: Attention) -> list[Tensor]:
        """For each k, the [k, R] tokens of a round from each live row. Those after a wrong one do not matter."""

    @abstractmethod
    def drafter(self, k: int) -> Drafter:
        """For rounds of k drafts. Near a reply's limit, it is asked for only the first `depth` of them."""

    @abstractmethod
    def weights_read(self, k: int) -> int:
        """In a round of k drafts, which at low load is what the round costs."""

    @abstractmethod
    def step_bytes(self, hyper: Hyperparameters, shape: BatchShape, size: int, on_gpu: bool) -> float:
        """The most that one micro-batch adds to the memory, with values of `size` bytes."""

    @abstractmethod
    def row_flops(self, hyper: Hyperparameters) -> RowFlops:
        """By this, a step's samples are shared among ranks."""
