"""A request's sampling settings and template switches, under vLLM's names."""

import math
import re
from collections.abc import Callable
from typing import Any

from eagle_train.traffic.entry import JsonObject
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested, nested_or_text

_RANGES: dict[str, tuple[type, Callable[[float], bool]]] = {
    "temperature": (float, lambda value: 0 <= value <= 2),
    "top_p": (float, lambda value: 0 < value <= 1),
    "top_k": (int, lambda value: -1 <= value < 2**31),
    "min_p": (float, lambda value: 0 <= value <= 1),
    "repetition_penalty": (float, lambda value: 0 < value < math.inf),
    "presence_penalty": (float, lambda value: -2 <= value <= 2),
    "frequency_penalty": (float, lambda value: -2 <= value <= 2),
    "max_tokens": (int, lambda value: 1 <= value < 2**31),
    "seed": (int, lambda value: -(2**63) <= value < 2**63),
}
_NAMES = {
    **{name: name for name in _RANGES},
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("stop", "stop_sequences"), "stop"),
}
"""Of two names for one setting, the later wins."""
_THOUSANDS = re.compile(r"\d+\.\d{3}")
"""As in "2.000", which is 2 or 2000."""
_UNSET = ("", "none", "null", "nan")


def _number(name: str, value: Any) -> float | None:
    kind, in_range = _RANGES[name]
    if isinstance(value, str):
        text = value.strip().lower()
        if text in _UNSET:
            return None
        if kind is int and _THOUSANDS.fullmatch(text):
            raise Unusable("bad_sampling")
        try:
            value = (
                int(text)
                if text.lstrip("-").isdigit()
                else float(text.replace(",", ".") if kind is float else text)
            )
        except ValueError:
            raise Unusable("bad_sampling") from None
    # pandas writes NaN for an empty cell, and Langfuse an infinite limit for an unset one.
    if value != value or (name == "max_tokens" and value == math.inf):
        return None
    if type(value) not in (int, float) or not in_range(value) or kind(value) != value:
        raise Unusable("bad_sampling")
    number: float = kind(value)
    return max(number, 0) if name == "top_k" else number


def _stop(value: Any) -> list[str] | None:
    parsed = nested_or_text(value)
    stops = parsed if isinstance(parsed, list) else [value]
    if not all(isinstance(stop, str) for stop in stops):
        raise Unusable("bad_sampling")
    return [stop for stop in stops if stop] or None


def read_sampling(body: JsonObject) -> dict[str, Any]:
    sampling = {}
    for key, name in _NAMES.items():
        if body.get(key) is not None:
            value = _stop(body[key]) if name == "stop" else _number(name, body[key])
            if value is not None:
                sampling[name] = value
    return dict(sorted(sampling.items()))


def read_template_kwargs(body: JsonObject) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    reasoning, thinking = body.get("reasoning"), body.get("thinking")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else body.get("reasoning_effort")
    if effort and isinstance(effort, str):
        kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if isinstance(thinking, dict) and thinking.get("type"):
        kwargs["enable_thinking"] = thinking["type"] != "disabled"
    if isinstance(body.get("enable_thinking"), bool):
        kwargs["enable_thinking"] = body["enable_thinking"]
    kwargs |= (nested(body.get("chat_template_kwargs")) or {}).items()
    return dict(sorted(kwargs.items()))
