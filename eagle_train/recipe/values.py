"""Read a value as what its key takes: `0.20` is a version here, and a number there."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from numbers import Real
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue, TypeAdapter

from eagle_train.errors import InputError
from eagle_train.recipe.flags import FLAG
from eagle_train.recipe.scalars import Word, unquoted
from eagle_train.recipe.text import parse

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


def _number(value: Any) -> Any:
    """`noise: off` is 0, but `epochs: on` names no number."""
    if str(value).lower() in ("false", "no", "off"):
        return 0
    value = unquoted(value) if isinstance(value, str) else value
    return _text(value) if isinstance(value, bool | str) else _bare(value)


def _bare(value: Any) -> Any:
    """A number without its spelling."""
    return value.real if isinstance(value, int | float) and not isinstance(value, bool) else value


def _switch(text: str) -> bool | str:
    with suppress(ValueError):
        return _BOOL.validate_python(text.strip())
    return str(text)


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | Real | PurePath | date) else value


def _json(value: Any, name: str = "") -> Any:
    """Only the spelling tells the type here. The text "false" would count as true, so it is never meant."""
    if isinstance(value, Mapping):
        return {str(key): _json(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if not isinstance(value, str):
        return _bare(value)
    word, is_switch = value.lower(), isinstance(value, Word) or SWITCH_NAME.fullmatch(name)
    if word in ("true", "false") or (is_switch and word in ("yes", "no", "on", "off")):
        return _switch(value)
    return None if _is_none(value) else str(value)


def _is_none(value: Any) -> bool:
    return isinstance(value, Word) and value == "None"


def _words(line: str, where: str) -> list[str]:
    # A pasted command has backslashes that continue its lines, and no-break spaces from a web page.
    line = re.sub(r"(?<!\S)\\\s|\xa0", " ", line)
    try:
        words = shlex.split(line)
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
    if value is None or (NoneType in kinds and _is_none(value)):
        return None
    if isinstance(value, str) and kinds.keys() & {list, dict} and value.startswith(("[", "{")):
        value = parse(value, f"{where}: {key}")
    if list in kinds and isinstance(value, str | Real | PurePath | list | tuple | Mapping):
        return [as_meant(item, kinds[list], key, where) for item in _items(value, key, f"{where}: {key}")]
    if dict in kinds and isinstance(value, Mapping):
        if kinds[dict] is JsonValue:
            return _json(value)
        if key == "server.env":  # vLLM reads most of its switches as integers.
            value = {name: int(item) if isinstance(item, bool) else item for name, item in value.items()}
        return {str(name): as_meant(item, kinds[dict], key, where) for name, item in value.items()}
    if bool in kinds:
        return _switch(value) if isinstance(value, str) else _bare(value)
    return _number(value) if kinds.keys() & {int, float} else _text(value)
