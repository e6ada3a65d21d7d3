"""Read a value as what its key takes: `0.20` is a version here, and a number there."""

import json
import math
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue, TypeAdapter

from eagle_train.errors import InputError
from eagle_train.recipe.flags import FLAG
from eagle_train.recipe.text import Unquoted, parse

FLAG_LISTS = "server.args", "server.extra_args"
SWITCH_NAME = re.compile(r"enable_\w+|thinking")
"""Of template switches, for which even a quoted "no" or "off" means false."""
_BOOL = TypeAdapter(bool)


def kinds_of(annotation: Any) -> dict[Any, Any]:
    """The types that a key takes. A list or a dict has the annotation of its values beside it."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return kinds_of(args[0])
    if origin in (Union, UnionType):
        return {kind: inner for arg in args for kind, inner in kinds_of(arg).items()}
    if origin is Literal:
        return dict.fromkeys(map(type, args))
    return {origin: args[-1]} if origin else {annotation: None}


def _number(text: str) -> int | float | str:
    """A leading zero changes nothing, and only `0o`, `0x` or `0b` names another base."""
    for read in (int, partial(int, base=0), float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := read(text)):
                return number
    return str(text)


def _switch(text: str) -> bool | str:
    with suppress(ValueError):
        return _BOOL.validate_python(text.strip())
    return str(text)


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | Real | PurePath) else value


def _json(value: Any, name: str = "") -> Any:
    """Only the spelling tells the type here. The text "false" would count as true, so it is never meant."""
    if isinstance(value, Mapping):
        return {str(key): _json(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if not isinstance(value, str):
        return value
    unquoted, word = isinstance(value, Unquoted), value.lower()
    if word in ("true", "false") or (
        word in ("yes", "no", "on", "off") and (unquoted or SWITCH_NAME.fullmatch(name))
    ):
        return _switch(value)
    if not unquoted:
        return value
    return None if value == "None" else _number(value)


def _variable(value: Any) -> Any:
    """vLLM reads most of its switches as integers."""
    return (
        {"true": "1", "false": "0"}.get(str(value).lower(), value)
        if isinstance(value, bool | Unquoted)
        else value
    )


def _words(line: str, where: str) -> list[str]:
    try:
        words = shlex.split(re.sub(r"(?<!\S)\\\s", " ", line))  # Less the backslashes that continue a line.
        for word in words:
            if json_text := re.match(r"(?:-[\w.-]+=)?(\{.*)", word, re.DOTALL):
                json.loads(json_text[1])
    except ValueError as error:
        raise InputError(
            f"{where} has an unclosed quote, or JSON that is broken or not in single quotes",
            "Quote it as you do in a shell.",
        ) from error
    return words


def _flags(items: list[Any], where: str) -> list[Any]:
    """An item may also be a flag together with its value, or the JSON that a flag takes."""
    words: list[Any] = []
    for item in items:
        if isinstance(item, str) and re.match(rf"{FLAG.pattern}\s", item):
            words += _words(item, where)
        elif not isinstance(item, Mapping):
            words.append(item)
        elif words and str(words[-1]).startswith("-") and not any(str(key).startswith("-") for key in item):
            words.append(json.dumps(_json(item)))
        else:
            raise InputError(
                f"{where} has a colon and a space outside quotes, which makes it a mapping",
                """Write a list, as in [--max-model-len, 8192, --limit-mm-per-prompt, {"image": 0}].""",
            )
    return words


def _items(value: Any, key: str, where: str) -> list[Any]:
    if isinstance(value, str):
        is_line = key in (*FLAG_LISTS, "server.command")
        return _words(value, where) if is_line else value.replace(",", " ").split()
    items = list(value) if isinstance(value, list | tuple) else [value]
    return _flags(items, where) if key in FLAG_LISTS else items


def as_meant(value: Any, annotation: Any, key: str, where: str) -> Any:
    """What cannot be read so is returned for the model to refuse."""
    kinds = kinds_of(annotation)
    if value is None or (NoneType in kinds and isinstance(value, Unquoted) and value == "None"):
        return None
    if isinstance(value, str) and kinds.keys() & {list, dict} and value.startswith(("[", "{")):
        value = parse(value, f"{where}: {key}")
    if list in kinds and isinstance(value, str | Real | PurePath | list | tuple | Mapping):
        return [as_meant(item, kinds[list], key, where) for item in _items(value, key, f"{where}: {key}")]
    if dict in kinds and isinstance(value, Mapping):
        if kinds[dict] is JsonValue:
            return _json(value)
        return {
            str(name): as_meant(_variable(item) if key == "server.env" else item, kinds[dict], key, where)
            for name, item in value.items()
        }
    if bool in kinds:
        return _switch(value) if isinstance(value, str) else value
    if kinds.keys() & {int, float}:
        if not isinstance(value, str | bool):
            return value
        # `noise: off` is 0, but `epochs: on` names no number.
        return 0 if str(value).lower() in ("false", "no", "off") else _number(_text(value))
    return _text(value)
