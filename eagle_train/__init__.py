"""Train an EAGLE-3 draft head on your own LLM traffic.

The names in `__all__` are the public interface: one function for each command, and two errors. Submodules
are internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagle_train.errors import EagleTrainError, InputError

if TYPE_CHECKING:
    from eagle_train.pipeline.diagnose import diagnose
    from eagle_train.pipeline.distill import capture, distill, regenerate, train
    from eagle_train.pipeline.evaluate import evaluate
    from eagle_train.pipeline.export import export
    from eagle_train.pipeline.forget import forget
    from eagle_train.pipeline.generate import generate
    from eagle_train.pipeline.ingest import ingest
    from eagle_train.pipeline.plan import plan
    from eagle_train.pipeline.push import push
    from eagle_train.pipeline.recipes import recipes
    from eagle_train.pipeline.verify import verify

__all__ = [
    "EagleTrainError",
    "InputError",
    "capture",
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
    "regenerate",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'eagle_train' has no attribute {name!r}")
    module = "distill" if name in ("capture", "regenerate", "train") else name
    return getattr(import_module(f"eagle_train.pipeline.{module}"), name)
