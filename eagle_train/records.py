"""The records that pass from stage to stage.

Tensor shapes use the same letters in the whole package:

    T   tokens of a sample (P prompt + G generated)     H   head width
    N   rows of a packed batch                          Ht  target width
    R   live rows: those with a supervised prediction   A   aux states
    S   unrolled steps                                  V   target vocabulary
    n   query heads        m   key and value heads      Vd  draft vocabulary
    d   query and key width per head                    dv  value width per head
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Message = dict[str, Any]
"""An OpenAI chat message as templates want it: string `content`, tool arguments as objects."""

Split = Literal["train", "validation", "test"]


@dataclass(frozen=True)
class Sampling:
    """Decoding settings, under vLLM's names. None leaves the choice to the next source in line."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | None = None
    seed: int | None = None

    @property
    def plain_greedy(self) -> bool:
        """The next token is simply the top logit."""
        penalised = (
            self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1.0)
        )
        return not self.temperature and not penalised

    def given(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def over(self, fallback: Sampling) -> Sampling:
        return replace(fallback, **self.given())


PROMPT_SWITCHES = "add_generation_prompt", "continue_final_message", "add_special_tokens"
"""Among a request's `template_kwargs`, these say how its prompt begins and ends."""
RENDERED_CONSTRAINTS = "tool_choice", "response_format"
"""vLLM shows these to a target's own renderer, as Kimi-K3 has, but not to a template."""


def calls_as_sent(message: Message) -> list[dict[str, Any]]:
    """Its tool calls as the chat API has them, with their arguments as JSON text."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls


def constrains(setting: tuple[str, Any]) -> bool:
    """Whether a name and its value restrict the tokens of a reply. For `tool_choice: none`, vLLM does not."""
    return setting[0] not in PROMPT_SWITCHES and setting != ("tool_choice", "none")


@dataclass(frozen=True)
class Request:
    """One turn for the target to answer."""

    key: str
    """A digest of all that decides the reply. Equal requests have equal keys in every file and run."""
    conversation: str
    """The conversation's id: the log's own, else a digest. Never traffic text."""
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: Sampling = Sampling()
    rendered: str | list[int] | None = None
    """A prompt that was logged after templating, as text or token ids. It replaces `messages`."""
    logged_reply: Message | None = None
    """Set when the recipe keeps the logged reply in place of a regenerated one."""
    source: str = ""
    """The traffic argument that it came from."""
    split: Split = "train"
    weight: float = 1.0
    """How often an epoch uses it, on average."""
    constraints: dict[str, Any] = field(default_factory=dict)
    """What else steered the reply, such as `tool_choice` and `response_format`, under vLLM's names."""
    logged_prompt: int | list[int] | None = field(default=None, compare=False)
    """The prompt's ids, or their count, where the log has them."""
    model: str | None = field(default=None, compare=False)
    """The name under which the log has the model."""
    time: int = field(default=0, compare=False)
    """When it was logged, in seconds since 1970, or 0."""


@dataclass(frozen=True)
class TopLogprobs:
    """The target's likeliest tokens at each reply position, for targets that emit no final state."""

    ids: list[list[int]]
    logprobs: list[list[float]]


@dataclass(frozen=True)
class Sample:
    """The ids that the target saw, and the ids that it generated."""

    key: str
    prompt: list[int]
    reply: list[int]
    cut: bool = False
    """The reply ended at a token limit."""
    top: TopLogprobs | None = None
    unconstrained: bool = False
    """The request had constraints, which the teacher could not apply."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply


@dataclass(frozen=True)
class Skip:
    """A request that gave no sample. `reason` is a fixed phrase, never traffic text."""

    key: str
    reason: str
    permanent: bool = True
    """False for a fault that may pass, so that the next run asks again."""


class Rows(Protocol):
    """A tensor, or something that becomes one when it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class Features:
    """A sample with the target's states. The last token is never fed to the target, so it has none.

    The teacher's distribution for reply token i is row i of `final` and `log_norm` where the target
    emits its final state, else row i of `top_ids` and `top_logprobs`.
    """

    key: str
    tokens: Tensor
    """[T] int64."""
    prompt_length: int
    aux: tuple[Rows, ...]
    """[T - 1, A * Ht] in consecutive pieces, the aux layers side by side in ascending order."""
    top_ids: Tensor
    """[G, K] int64, likeliest first. K is 1 beside a final state."""
    top_logprobs: Tensor
    """[G, K] float32."""
    final: Tensor | None = None
    """[G, Ht], after the final norm."""
    log_norm: Tensor | None = None
    """[G] float32, the log-sum-exp of the logits over the whole vocabulary."""
    layers: tuple[int, ...] = ()
    """Those in `aux`, where they may be more than one head's."""

    @property
    def reply_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def aux_rows(self, start: int, stop: int) -> list[Tensor]:
        """The pieces of `aux`, cut to a range of positions. There is at least one."""
        pieces = []
        for piece in self.aux:
            if start < len(piece) and stop > 0:
                pieces.append(piece[max(start, 0) : stop])
            start, stop = start - len(piece), stop - len(piece)
        return pieces or [self.aux[0][:0]]


def common_prefix(a: Tensor | NDArray[Any], b: Tensor | NDArray[Any]) -> int:
    """How many leading tokens two sequences share."""
    differs = np.asarray(a[: len(b)] != b[: len(a)])
    return int(differs.argmax()) if differs.any() else len(differs)


@dataclass(frozen=True)
class GroupedSpec:
    """Llama-style attention."""

    num_key_value_heads: int
    head_dim: int
    attention_bias: bool = False


@dataclass(frozen=True)
class LatentSpec:
    """DeepSeek's multi-head latent attention (MLA)."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True)
class Hyperparameters:
    """`TrainSettings` describes the fields. The defaults here leave every aid off."""

    epochs: int = 3
    batch_tokens: int = 512
    unroll: int = 3
    step_decay: float = 0.8
    optimizer: str = "muon"
    learning_rate: float = 1e-3
    momentum: float = 0.95
    warmup: float = 0.03
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    noise: float = 0.0
    state_loss: float = 0.0
    fitted_start: bool = False
    freeze_output: bool = False
    freeze_experts: bool = True
    anchors: float = 1.0
    block_decay: float = 0.8
    sorted_steps: int | None = None
    """Long conversations are sorted by length within each run of this many steps. None where `start.json` is older
    than version 3: such a run only shuffles them, and with another generator."""
    patience: float | None = None
    """The share of the steps after which a validation figure that has not risen cuts training short."""


@dataclass(frozen=True)
class Finding:
    """Something that a check noticed, and what to do about it."""

    code: str
    severity: Literal["error", "warning", "info"]
    message: str
    fix: str = ""
