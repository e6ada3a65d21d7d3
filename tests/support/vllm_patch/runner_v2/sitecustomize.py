"""Lets vLLM 0.32's model runner V2, which DSpark needs, run on a CPU. Put this folder on the server's PYTHONPATH.

That runner wants a Triton with a CPU backend, and takes any entry of that name for one. Triton's interpreter then
runs its kernels, rightly but slowly: such a server is not for timing.
"""

import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

from triton.backends import backends

backends["cpu"] = SimpleNamespace(driver=None)
