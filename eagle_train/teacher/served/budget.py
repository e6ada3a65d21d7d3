"""A bound on the bytes of state that requests in flight may write."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from eagle_train.errors import InputError
from eagle_train.teacher.served.attempt import off_the_clock, on_giving_up


class ByteBudget:
    def __init__(self, limit: float, cap: float = math.inf) -> None:
        """One request alone may pass `limit`. Nothing may pass `cap`."""
        self.limit, self.cap, self.used = min(limit, cap), cap, 0
        self._changed = threading.Condition()

    def check(self, size: int) -> None:
        if size > self.cap:
            raise InputError(
                f"One request's states take {size / 1e9:,.3g} GB, and store.max_gb leaves {self.cap / 1e9:,.3g} GB for them",
                f"Make store.max_gb at least {math.ceil(10 * size / self.cap) / 10:g} times as large, and run again.",
            )

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        """Wait for room. An attempt that is given up loses it at once, or a hung server could keep it all."""

        def release() -> None:
            nonlocal size
            with self._changed:
                self.used, size = self.used - size, 0
                self._changed.notify_all()

        self.check(size)
        with off_the_clock(), self._changed:
            self._changed.wait_for(lambda: size == 0 or self.used == 0 or self.used + size <= self.limit)
            self.used += size
        try:
            on_giving_up(release)
            yield
        finally:
            release()
