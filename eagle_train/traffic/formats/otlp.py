"""How OpenTelemetry's exporters write spans and their attributes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from eagle_train.traffic.entry import JsonObject, Row
from eagle_train.traffic.values import nested, with_field_names

CUT = ...
"""Stands for a list with gaps: a span over its limit of attributes loses the oldest."""


def typed_value(typed: Any) -> Any:
    """Of OTLP's wrapping, such as {"intValue": "5"}. Anything else is its own value."""
    if not (isinstance(typed, dict) and len(typed) == 1):
        return typed or None
    kind, value = next(iter(with_field_names(typed).items()))
    if kind == "array_value":
        return [typed_value(element) for element in value.get("values", ())]
    if kind == "kvlist_value":
        return attributes_of(value.get("values"))
    return int(value or 0) if kind == "int_value" else value if kind.endswith("_value") else typed


def attributes_of(logged: Any) -> JsonObject:
    logged = nested(logged) or {}
    if isinstance(logged, dict):
        return logged
    return {pair["key"]: typed_value(pair.get("value")) for pair in logged}


def decoded(logged: JsonObject) -> JsonObject:
    """A span, an event or a log record, with its `attributes` as one plain object."""
    fields = with_field_names(logged)
    return fields | {"attributes": attributes_of(fields.get("attributes"))}


def _tree(flat: Any) -> Any:
    """Emitters flatten objects and lists into names such as `0.message.role`."""
    if not isinstance(flat, dict):
        return flat
    branches: dict[str, JsonObject] = defaultdict(dict)
    for name, value in flat.items():
        first, _, rest = name.partition(".")
        branches[first][rest] = value
    tree = {first: branch[""] if "" in branch else _tree(branch) for first, branch in branches.items()}
    if not tree or not all(map(str.isdigit, tree)):
        return tree
    if max(map(int, tree)) >= len(tree) + ("0" not in tree and "1" in tree):
        return CUT
    return [tree[number] for number in sorted(tree, key=int)]


def attribute(attributes: JsonObject, name: str) -> Any:
    """An attribute that is stored whole, flattened, or in nested objects as Phoenix exports it."""
    first, _, rest = name.partition(".")
    if rest and isinstance(attributes.get(first), dict):
        return attribute(attributes[first], rest)
    if name in attributes:
        value = attributes[name]
        return list(map(_tree, value)) if isinstance(value, list) and name.startswith("llm.") else value
    prefix = f"{name}."
    return _tree({key[len(prefix) :]: value for key, value in attributes.items() if key.startswith(prefix)})


def spans_of(row: Row) -> Iterator[JsonObject]:
    for outer, inner, leaves in (
        ("resource_spans", "scope_spans", "spans"),
        ("resource_logs", "scope_logs", "log_records"),
    ):
        for resource in row.get(outer) or ():
            for scope in with_field_names(resource)[inner]:
                yield from with_field_names(scope).get(leaves, ())
