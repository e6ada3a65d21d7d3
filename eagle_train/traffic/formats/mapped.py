"""Home-made logs, read through the recipe's field mapping."""

from typing import Any

from eagle_train.recipe.traffic import FieldMap
from eagle_train.traffic.entry import Place, Row
from eagle_train.traffic.formats.base import Sink
from eagle_train.traffic.formats.calls import CallReader
from eagle_train.traffic.parts import text_of
from eagle_train.traffic.times import seconds
from eagle_train.traffic.values import field_name, nested, nested_or_text, with_field_names


def _at(value: Any, path: str | None) -> Any:
    """Follow a dotted path through objects, lists and JSON held in strings. None where it leads nowhere."""
    if not path:
        return None
    value = nested_or_text(value)
    step, _, rest = path.partition(".")
    if isinstance(value, dict):
        fields = with_field_names(value)
        if field_name(path) in fields:
            return fields[field_name(path)]
        return _at(fields.get(field_name(step)), rest)
    if isinstance(value, list) and step.lstrip("-").isdigit() and -len(value) <= int(step) < len(value):
        return _at(value[int(step)], rest) if rest else value[int(step)]
    return None


class Mapped(CallReader):
    """It claims only the rows that have its fields, so other formats can be mixed in."""

    name, cut = "mapped", "logger_cut"

    def __init__(self, sink: Sink, fields: FieldMap) -> None:
        super().__init__(sink)
        self._fields = fields
        paths = filter(None, (fields.messages, fields.prompt))
        self.signatures = tuple(
            {field_name(name)} for path in paths for name in (path, path.partition(".")[0])
        )

    def read(self, row: Row, place: Place) -> None:
        fields = self._fields
        messages = list(nested(_at(row, fields.messages)) or ())
        for name, path in (("role", fields.role), ("content", fields.content)):
            if path:
                messages = [{**message, name: _at(message, path)} for message in messages]
        prompt = _at(row, fields.prompt)
        if messages and prompt:
            messages.append({"role": "user", "content": prompt})
        parameters = (nested(_at(row, fields.parameters)) or {}) if fields.parameters else row
        body = with_field_names(parameters) | {"messages": messages, "input": None, "prompt": text_of(prompt)}
        for name, path in (
            ("system", fields.system),
            ("tools", fields.tools),
            ("session_id", fields.session),
        ):
            if path:
                body[name] = _at(row, path)
        place = place._replace(time=seconds(_at(row, fields.time))) if fields.time else place
        self.emit_call(body, _at(row, fields.reply), place)
