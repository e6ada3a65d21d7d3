"""Lets vLLM 0.32's model runner V2, which DSpark needs, run on a CPU. Put this folder on the server's PYTHONPATH.

That runner wants a Triton with a CPU backend, and takes any entry of that name for one. Triton's interpreter then
runs its kernels, rightly but slowly: such a server is not for timing.
"""

import os
from functools import cache
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

from triton.backends import backends
from triton.runtime import interpreter

backends["cpu"] = SimpleNamespace(driver=None)


@cache
def patch_once(function, patch=interpreter._patch_lang):
    """The interpreter adapts Triton's language anew at every call, which takes most of its time."""
    patch(function)
    return interpreter._LangPatchScope()


interpreter._patch_lang = patch_once
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
    sanitize_overflow=False
)  # As on a GPU.
