"""Write the table of target classes for which vLLM has EAGLE-3, from the source of its releases.

    python scripts/write_vllm_architectures.py vllm-0.18.0 vllm-0.19.0 ...

Each folder is an unpacked wheel, named for its version. Give one for every minor version that the table covers.
"""

import ast
import re
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

TABLE = Path(__file__).parents[1] / "eagle_train/engines/vllm_architectures.txt"
GENERATIVE = "_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS"


@cache
def _module(root: Path, name: str) -> tuple[ast.Module, str]:
    """Its tree, and the package from which its relative imports start."""
    path = root.joinpath(*name.split("."))
    if (path / "__init__.py").exists():
        return ast.parse((path / "__init__.py").read_text()), name
    file = path.with_suffix(".py")
    return ast.parse(file.read_text() if file.exists() else ""), name.rpartition(".")[0]


def _has_eagle3(root: Path, module: str, name: str) -> bool:
    """Whether the class inherits the interface. Of a class for each platform, CUDA's counts."""
    if name == "SupportsEagle3":
        return True
    tree, package = _module(root, module)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
            return any(_has_eagle3(root, module, base.id) for base in bases if isinstance(base, ast.Name))
    found = [
        (
            ".".join(filter(None, [node.level and package.rsplit(".", node.level - 1)[0], node.module])),
            alias.name,
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if (alias.asname or alias.name) == name
    ]
    return bool(found) and _has_eagle3(root, *max(found, key=lambda pair: "nvidia" in pair[0]))


def classes(root: Path) -> set[str]:
    found = set()
    for node in _module(root, "vllm.model_executor.models.registry")[0].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in GENERATIVE:
            for architecture, (module, name) in ast.literal_eval(node.value).items():
                module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
                if _has_eagle3(root, module, name):
                    found.add(architecture)
    return found


def main() -> None:
    versions = defaultdict(list)
    for minor, root in sorted((int(re.findall(r"0\.(\d+)\.", Path(f).name)[0]), f) for f in sys.argv[1:]):
        for architecture in classes(Path(root)):
            spans = versions[architecture]
            if spans and spans[-1][1] == minor - 1:
                spans[-1][1] = minor
            else:
                spans.append([minor, minor])
    lines = (f"{name} {' '.join(f'{a}-{b}' for a, b in spans)}\n" for name, spans in sorted(versions.items()))
    TABLE.write_text("".join(lines))


if __name__ == "__main__":
    main()
