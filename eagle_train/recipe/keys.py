"""Put dotted and nested keys, in any mixture, into their sections."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import JsonValue

from eagle_train.errors import InputError
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.section import Section
from eagle_train.recipe.values import as_meant, kinds_of


def _annotations(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        if isinstance(field.default, Section):
            yield from _annotations(type(field.default), f"{prefix}{name}.")


KEYS = dict(_annotations(Recipe))
SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}


def _nest(parts: list[str], value: Any) -> Any:
    return {parts[0]: _nest(parts[1:], value)} if parts else value


def _settings(key: str, value: Any, where: str) -> Iterator[dict[str, Any]]:
    """Each setting by itself, within its sections."""
    if key in SECTIONS and isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _settings(f"{key}.{name}", inner, where)
        return
    if known := next(
        (each for each in KEYS if each not in SECTIONS and f"{key}.".startswith(f"{each}.")), None
    ):
        if rest := key[len(known) + 1 :]:
            # The names in `traffic.weights` have dots of their own.
            value = _nest(rest.split(".") if kinds_of(KEYS[known]).get(dict) is JsonValue else [rest], value)
        key, value = known, as_meant(value, KEYS[known], known, where)
    yield _nest(key.split("."), value)


def _add(content: dict[str, Any], more: dict[str, Any], where: str, once: bool, prefix: str = "") -> None:
    for name, value in more.items():
        if isinstance(content.get(name), dict) and isinstance(value, dict):
            _add(content[name], value, where, once, f"{prefix}{name}.")
        elif once and name in content:
            raise InputError(f"{where}: {prefix}{name} is given twice", "Keep one of them.")
        else:
            content[name] = value


def nested(given: Mapping[str, Any], where: str, *, once: bool) -> dict[str, Any]:
    """With `once`, a setting that is given twice is an error. Otherwise the later one wins."""
    content: dict[str, Any] = {}
    for key, value in given.items():
        for setting in _settings(str(key), value, where):
            _add(content, setting, where, once)
    return content
