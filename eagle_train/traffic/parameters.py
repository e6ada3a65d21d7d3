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
_PASSED_ON = "bad_words", "ignore_eos", "logit_bias", "min_tokens", "stop_token_ids"
_FORMATS = "response_format", "text", "output_config", "output_format"
_STRUCTURES = "json", "regex", "choice", "grammar"
_CONSTRAINTS = {"tool_choice", "function_call", "structured_outputs", *_PASSED_ON, *_FORMATS}
_CONSTRAINTS |= {f"guided_{name}" for name in _STRUCTURES}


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
    # pandas writes NaN for an empty cell, and tracers -1 or infinity for a limit that was not set.
    if value != value or (name == "max_tokens" and value in (-1, math.inf)):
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
    sampling: dict[str, Any] = {}
    if _NAMES.keys().isdisjoint(body):
        return sampling
    for key, name in _NAMES.items():
        if body.get(key) is not None:
            value = _stop(body[key]) if name == "stop" else _number(name, body[key])
            if value is not None:
                sampling[name] = value
    return dict(sorted(sampling.items()))


def read_template_kwargs(body: JsonObject) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    reasoning, thinking = nested_or_text(body.get("reasoning")), nested_or_text(body.get("thinking"))
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else body.get("reasoning_effort")
    if effort and isinstance(effort, str):
        kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if isinstance(thinking, dict) and thinking.get("type"):
        kwargs["enable_thinking"] = thinking["type"] != "disabled"
    if isinstance(body.get("enable_thinking"), bool):
        kwargs["enable_thinking"] = body["enable_thinking"]
    kwargs |= (nested(body.get("chat_template_kwargs")) or {}).items()
    return dict(sorted(kwargs.items()))


def is_on(value: Any) -> bool:
    return value is True or (isinstance(value, str) and value.strip().lower() == "true")


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        if name := (choice.get("function") or choice).get("name") or choice.get("toolName"):
            return {"type": "function", "function": {"name": name}}
        choice = choice.get("type") if choice.get("type") != "allowed_tools" else choice
    return (
        choice
        if isinstance(choice, dict)
        else {"any": "required", "required": "required", "none": "none"}.get(choice)
    )


def _response_format(given: Any) -> JsonObject | None:
    """Chat Completions nests the schema; the other APIs do not. vLLM logs it under another name."""
    given = given.get("format", given) if isinstance(given, dict) else None
    if not isinstance(given, dict) or not str(given.get("type")).startswith(("json", "structural_tag")):
        return None
    spec = given.get("json_schema") or given
    if schema := spec.get("schema") or spec.get("json_schema"):
        return {"type": "json_schema", "json_schema": {"name": spec.get("name") or "reply", "schema": schema}}
    return given if given["type"] == "structural_tag" else {"type": "json_object"}


def read_constraints(body: JsonObject, has_tools: bool) -> JsonObject:
    """What restricts the reply's tokens, beside its sampling and its stop strings."""
    if not (names := _CONSTRAINTS & body.keys()):
        return {}
    given = {name: nested_or_text(body[name]) for name in names}
    structure = {name: given.get(f"guided_{name}") for name in _STRUCTURES} | (
        given.get("structured_outputs") or {}
    )
    found = {name: given[name] for name in _PASSED_ON if not isinstance(given.get(name, ""), str)} | {
        "tool_choice": has_tools and _tool_choice(given.get("tool_choice") or given.get("function_call")),
        "response_format": next(filter(None, (_response_format(given.get(name)) for name in _FORMATS)), None),
        "structured_outputs": {
            name: value for name, value in sorted(structure.items()) if value and name[0] != "_"
        },
    }
    return {name: value for name, value in found.items() if value}
