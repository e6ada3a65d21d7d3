"""vLLM's speculative-decoding counters, from its Prometheus endpoint."""

from collections import Counter
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from eagle_train.head.acceptance import Acceptance
from eagle_train.teacher.served.http import Fault, Server

ROUNDS = "vllm:spec_decode_num_drafts_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
GENERATED = "vllm:generation_tokens_total"


@dataclass(frozen=True)
class Counters:
    acceptance: Acceptance
    generated: int

    def since(self, before: "Counters") -> "Counters":
        now, then = self.acceptance, before.acceptance
        accepted = tuple(a - b for a, b in zip(now.accepted, then.accepted, strict=True))
        return Counters(Acceptance(now.rounds - then.rounds, accepted), self.generated - before.generated)


def read_counters(server: Server) -> Counters | None:
    """Summed over the server's engines. None if it does not speculate, or does not show its metrics."""
    totals: Counter[str] = Counter()
    positions: Counter[int] = Counter()
    try:
        for family in text_string_to_metric_families(server.text("/metrics")):
            for sample in family.samples:
                if sample.name == ACCEPTED:
                    positions[int(sample.labels["position"])] += int(sample.value)
                elif sample.name in (ROUNDS, GENERATED):
                    totals[sample.name] += int(sample.value)
    except (Fault, ValueError):
        return None
    accepted = tuple(positions[position] for position in range(len(positions)))
    return Counters(Acceptance(totals[ROUNDS], accepted), totals[GENERATED]) if positions else None
