"""The vLLM that a head is for. A release is known by its minor number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vllm:
    """The one that will serve the head."""

    version: str | None = None
    args: Sequence[str] = ()

    @property
    def release(self) -> int | None:
        return release_of(self.version)

    def since(self, release: int) -> bool:
        """One that is not known is taken to be recent."""
        return self.release is None or self.release >= release


RECENT = Vllm()


def release_of(version: str | None) -> int | None:
    """None also for 0.1.dev, which is what a build without the repository's tags calls itself."""
    match = re.match(r"v?(\d+)\.(\d+)", version or "")
    release = 1000 * int(match[1]) + int(match[2]) if match else 0
    return release if release > 1 else None
