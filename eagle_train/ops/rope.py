"""Rotary position settings, read from a config in any spelling, and the rotation that they define."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from eagle_train.errors import InputError

_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_YARN_OPTIONS = "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate"
_SYNONYMS = {"mrope": "default", "deepseek_yarn": "yarn"}
_NO_EFFECT_ON_TEXT = {"type", "rope_type", "mrope_section", "mrope_interleaved", "finetuned"}
PLAIN_ROPE = "--set 'head.rope={rope_type: default, rope_theta: 1000000}'"
SET_HEAD_ROPE = (
    f"Supported rope types: default, linear, llama3, yarn. Set head.rope to one of them, as in {PLAIN_ROPE}."
)


@dataclass(frozen=True)
class RopeSpec:
    """Fields carry the names that `rope_parameters` gives them."""

    rope_theta: float
    rope_type: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool | None = None

    def parameters(self) -> dict[str, Any]:
        """A complete `rope_parameters` dict."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        if self.partial_rotary_factor == 1:
            del given["partial_rotary_factor"]
        return given

    @property
    def reach(self) -> int | None:
        """The positions that YaRN's table holds. Other types have no such limit."""
        if self.rope_type != "yarn":
            return None
        return int((self.original_max_position_embeddings or 0) * (self.factor or 1))

    def turns_like(self, other: "RopeSpec") -> bool:
        """Whether both give the same frequencies. Gains differ by attention kind, and training absorbs them."""
        gains: dict[str, Any] = dict.fromkeys(("mscale", "mscale_all_dim", "attention_factor"))
        return replace(self, **gains) == replace(other, **gains)

    def magnitude(self, mscale: float | None) -> float:
        """YaRN's M(mscale)."""
        return 1 + 0.1 * (mscale or 0) * math.log(max(self.factor or 1, 1))

    def for_latent_attention(self, where: str, fix: str = "Use head.attention=llama.") -> "RopeSpec":
        """The settings as the engines' MLA reads them. Raises where it would compute something else."""
        if self.rope_type not in ("default", "yarn") or self.partial_rotary_factor != 1:
            kind = f"{self.rope_type} rope" if self.partial_rotary_factor == 1 else "partial rotary"
            raise InputError(f"{where}: the engines' MLA head has no {kind}", fix)
        if self.rope_type == "default":
            return self
        if self.attention_factor is not None or self.truncate is False:
            raise InputError(
                f"{where}: the engines' MLA head does not follow YaRN's attention_factor or truncate=false",
                fix,
            )
        mscale = 1.0 if self.mscale is None else self.mscale
        return replace(self, mscale=mscale, mscale_all_dim=self.mscale_all_dim or 0.0)


def read_rope(
    config: Mapping[str, Any], where: str, default_theta: float | None = None, fix: str = SET_HEAD_ROPE
) -> RopeSpec:
    """As transformers reads it: a non-empty `rope_scaling` displaces `rope_parameters`, theta included."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        raise InputError(f"{where}: rope settings that differ by layer are not supported", fix)
    kind = str(given.get("rope_type") or given.get("type") or "default")
    kind = _SYNONYMS.get(kind, kind)
    if kind not in _SCALING_KEYS:
        raise InputError(f"{where}: the rope type {kind!r} is not supported", fix)

    required = ("rope_theta", *_SCALING_KEYS[kind])
    allowed = (*required, "partial_rotary_factor", *(_YARN_OPTIONS if kind == "yarn" else ()))
    values = {"rope_theta": default_theta, "beta_fast": 32.0, "beta_slow": 1.0}
    for source in (config, given):
        values |= {key: value for key, value in source.items() if value is not None}
    if unknown := sorted(set(given) - _NO_EFFECT_ON_TEXT - set(RopeSpec.__dataclass_fields__)):
        raise InputError(f"{where}: the rope setting {unknown[0]!r} is not supported", fix)
    for key in allowed:
        value = values.get(key)
        if key in required and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{where}: {kind} rope needs a positive {key}", "Add it to the rope settings.")
        if not isinstance(value, int | float | None):
            raise InputError(f"{where}: the rope setting {key} is not a number", "Correct it.")
    chosen: dict[str, Any] = {key: values[key] for key in allowed if values.get(key) is not None}
    if not 0 < chosen.get("partial_rotary_factor", 1) <= 1:
        raise InputError(f"{where}: partial_rotary_factor must be above 0 and at most 1", "Correct it.")
    if chosen.get("truncate"):
        del chosen["truncate"]
    return RopeSpec(rope_type=kind, **chosen)


def frequencies(rope: RopeSpec, width: int) -> Tensor:
    """[width / 2] radians per position. float32 on purpose: the engines' rounding shows at long range."""
    periods = rope.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
    plain = 1.0 / periods
    factor, trained = rope.factor or 1.0, rope.original_max_position_embeddings or 0
    if rope.rope_type == "linear":
        return plain / factor
    if rope.rope_type == "llama3":
        low, high = rope.low_freq_factor or 1.0, rope.high_freq_factor or 1.0
        kept = ((trained / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / factor + kept * plain
    if rope.rope_type == "yarn":
        first, last = (
            width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(rope.rope_theta))
            for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
        )
        if rope.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        pair = torch.arange(width // 2, dtype=torch.float32, device="cpu")
        kept = 1 - ((pair - first) / (last - first or 0.001)).clamp(0, 1)
        return 1.0 / (factor * periods) * (1 - kept) + plain * kept
    return plain


def _gain(rope: RopeSpec, latent: bool) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if latent or (rope.mscale and rope.mscale_all_dim):
        return rope.magnitude(rope.mscale) / rope.magnitude(rope.mscale_all_dim)
    return rope.magnitude(1)


class Rotary:
    """Not a Module, so that casting a head to bfloat16 cannot round its frequencies."""

    def __init__(self, rope: RopeSpec, width: int, *, latent: bool) -> None:
        self.width = int(width * rope.partial_rotary_factor)
        self.frequencies = frequencies(rope, self.width)
        self.gain = _gain(rope, latent)
        self.interleaved = latent

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate the leading dimensions of x [rows, heads, width].

        Interleaved pairs come out as split halves. Queries and keys agree on that, so scores are unchanged.
        """
        self.frequencies = self.frequencies.to(x.device)
        angles = (positions.float()[:, None] * self.frequencies)[:, None]
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        turned, rest = x[..., : self.width], x[..., self.width :]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if self.interleaved else turned.chunk(2, -1)
        return torch.cat([(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype), rest], -1)
