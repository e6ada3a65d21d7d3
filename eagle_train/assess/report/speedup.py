"""The speed-up to expect at low load, where a pass costs about as much as the weights that it reads."""

from collections.abc import Callable, Sequence
from typing import Any

from eagle_train.drafts.base import HeadSpec
from eagle_train.drafts.kinds import meta_head
from eagle_train.target.overrides import levels
from eagle_train.target.spec import TargetSpec
from eagle_train.training.scoring import Scored, total

VERIFYING_A_DRAFT = 0.06
"""What one more token adds to a pass of the target. It is fitted to one measurement, with SmolLM2 on a CPU."""


def _active_parameters(target: TargetSpec) -> int:
    config, width = levels(target.config)[0], target.hidden_size
    experts = config.get("num_experts_per_tok") or config.get("num_experts_per_token")
    inner = target.intermediate_size
    if isinstance(experts, int):
        inner = (config.get("moe_intermediate_size") or inner) * (
            experts + (config.get("n_shared_experts") or 0)
        )
    return target.num_hidden_layers * 3 * width * (width + inner) + target.vocab_size * width


def round_cost(spec: HeadSpec, target: TargetSpec, k: int) -> float:
    """Of making and verifying k drafts, in passes of the target."""
    return 1 + meta_head(spec).weights_read(k) / _active_parameters(target) + k * VERIFYING_A_DRAFT


def figures_by_k(scores: Sequence[Scored], cost: Callable[[int], float]) -> list[dict[str, Any]]:
    """For each k that was scored. `cost` gives that of a round."""
    rows = []
    for k in scores[0].rounds:
        length = total(scores, k).length
        rows.append({"k": k, "acceptance_length": length, "expected_speedup": length / cost(k)})
    return rows


def fastest(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return max(rows, key=lambda row: row["expected_speedup"])
