"""vLLM's server for the tests, which start many: it takes a third less time to start, and less memory.

The CPU build would spawn its engine, and so import vLLM a second time. Forking is safe on one thread.
"""

import multiprocessing
import os
import sys
from functools import partial

from vllm.entrypoints.launchers.api_server.entry import main
from vllm.v1.engine import utils

if __name__ == "__main__":
    utils.get_mp_context = partial(multiprocessing.get_context, "fork")
    del os.environ["VLLM_CPU_KVCACHE_SPACE"]  # It counts in whole gigabytes.
    sys.argv += ["--kv-cache-memory-bytes", "256M"]
    main()
