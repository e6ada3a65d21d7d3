"""Parse YAML as people save it."""

import re
from pathlib import Path
from typing import Any

import yaml

from eagle_train.errors import InputError

LARGEST_RECIPE = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML loaders let pass, and aliases, which can expand without bound."""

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
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e6 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{where}{line} is not valid YAML: {error.problem}", "Correct it; indent with spaces."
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
            f"{path} is empty, or is not a recipe", "A recipe maps sections, such as `train:`, to their keys."
        )
    return content
