"""Parse YAML as people save it."""

from pathlib import Path
from typing import Any

import yaml

from eagle_train.errors import InputError
from eagle_train.recipe.scalars import unquoted

LARGEST_RECIPE = 1 << 20
SPACE_AFTER_COLON = "Put a space after each key's colon."


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML loaders let pass, and aliases, which can expand without bound."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        plain = kind is yaml.ScalarNode and implicit[0]
        return "!unquoted" if plain and not tag.endswith((":null", ":merge")) else tag

    def parse_flow_mapping_empty_value(self) -> Any:
        """Reached by `{a:1}`, which is the one key "a:1"."""
        raise yaml.MarkedYAMLError(problem="a key in braces has no value", problem_mark=self.get_mark())

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
            if key.tag == "!unquoted":
                key.tag = self.DEFAULT_SCALAR_TAG  # A key is always text.
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!unquoted", lambda _, node: unquoted(node.value))


def parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{where}{line} is not valid YAML: {error.problem}",
            f"{SPACE_AFTER_COLON} Indent with spaces, and quote a value that has punctuation such as * or a comma.",
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid YAML", "Save it as UTF-8 text.") from error


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            data = stream.read(LARGEST_RECIPE + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}", "Check the path.") from error
    if len(data) > LARGEST_RECIPE:
        raise InputError(f"{path} is over 1 MB, too large for a recipe", "Pass traffic with --traffic.")
    content = parse(data, str(path))
    if not isinstance(content, dict):
        raise InputError(
            f"{path} is empty, or is not a recipe",
            f"A recipe maps sections, such as `train:`, to their keys. {SPACE_AFTER_COLON}",
        )
    return content
