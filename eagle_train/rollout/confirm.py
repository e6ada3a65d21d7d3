"""Tell from a server's counters whether its new head is drafting."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from eagle_train.acceptance import Acceptance
from eagle_train.assess.diagnosis.signatures import DEAD_LENGTH, LASTING_ROUNDS
from eagle_train.errors import EagleTrainError
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.speculation import counters_of, steady_counters

PROBE_TOKENS = 48
DEVIATIONS = 2
KEPT_ON_PROBES = 1 / 3
"""Of the old head's accepted drafts. The probes are not the server's traffic, so a good head may do worse on them."""


def _live(server: Server, seconds: float) -> Acceptance:
    before = counters_of(server)
    time.sleep(seconds)
    return counters_of(server).since(before).acceptance


def _probed(server: Server, prompts: Sequence[str]) -> Acceptance:
    def ask(prompt: str) -> None:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
            "max_tokens": PROBE_TOKENS,
        }
        server.json("/v1/chat/completions", body)

    before = steady_counters(server)
    try:
        server.model = server.json("/v1/models")["data"][0]["id"]
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(ask, prompts))
    except Fault as fault:
        raise EagleTrainError(f"A request to {server.url} failed: {fault}", "Its log may say why.") from None
    return steady_counters(server).since(before).acceptance


@dataclass(frozen=True)
class Trial:
    """The old head's count, to set the new one's beside."""

    server: Server
    seconds: float
    prompts: Sequence[str]
    before: Acceptance
    probed: bool

    @classmethod
    def begun(cls, server: Server, seconds: float, prompts: Sequence[str]) -> "Trial":
        """On its own traffic, if there is enough."""
        if (live := _live(server, seconds)).rounds >= LASTING_ROUNDS:
            return cls(server, seconds, prompts, live, False)
        return cls(server, seconds, prompts, _probed(server, prompts), True)

    def after(self) -> tuple[Acceptance, bool]:
        """And whether it took probes, as it does if the traffic has stopped meanwhile."""
        if not self.probed and (live := _live(self.server, self.seconds)).rounds >= LASTING_ROUNDS / 2:
            return live, False
        return _probed(self.server, self.prompts), True

    def fault(self, after: Acceptance, probed: bool, may_lose: float) -> str | None:
        was, now, k = self.before.length, after.length, len(after.accepted)
        if not after.rounds:
            return "it made no drafts"
        if probed:
            least = 1 + KEPT_ON_PROBES * (was - 1) if self.probed else DEAD_LENGTH
        else:
            # The rounds of a reply are alike, which makes the deviation of a round as good as k.
            noise = DEVIATIONS * k * math.sqrt(1 / self.before.rounds + 1 / after.rounds)
            least = max(was - noise, (1 + was) / 2)
        if was >= DEAD_LENGTH and now < max((1 - may_lose) * least, DEAD_LENGTH):
            return f"its acceptance length fell from {was:.2f} to {now:.2f}"
        return None
