"""For the tests' many short processes. Collecting garbage while torch loads, and at exit, takes a third of their time."""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)
