"""Train an EAGLE-3, DFlash, DSpark or MTP draft head on your own LLM traffic.

The names in `__all__` are the public interface: one function for each command, and two errors. Submodules
are internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagle_train.errors import EagleTrainError, InputError

if TYPE_CHECKING:
    from eagle_train.commands.compare import compare
    from eagle_train.commands.deploy import deploy
    from eagle_train.commands.diagnose import diagnose
    from eagle_train.commands.distill import capture, distill, regenerate, train
    from eagle_train.commands.evaluate import evaluate
    from eagle_train.commands.export import export
    from eagle_train.commands.forget import forget
    from eagle_train.commands.generate import generate
    from eagle_train.commands.ingest import ingest
    from eagle_train.commands.plan import plan
    from eagle_train.commands.push import push
    from eagle_train.commands.recipes import recipes
    from eagle_train.commands.refresh import refresh
    from eagle_train.commands.verify import verify

__all__ = [
    "EagleTrainError",
    "InputError",
    "capture",
    "compare",
    "deploy",
    "diagnose",
    "distill",
    "evaluate",
    "export",
    "forget",
    "generate",
    "ingest",
    "plan",
    "push",
    "recipes",
    "refresh",
    "regenerate",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'eagle_train' has no attribute {name!r}")
    module = "distill" if name in ("capture", "regenerate", "train") else name
    return getattr(import_module(f"eagle_train.commands.{module}"), name)
