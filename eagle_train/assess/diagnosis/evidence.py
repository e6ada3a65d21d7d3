"""All that `diagnose` gathers before it judges."""

from collections.abc import Sequence
from dataclasses import dataclass

from eagle_train.assess.diagnosis.trial import Bench
from eagle_train.records import Features, Finding
from eagle_train.target.spec import TargetSpec


@dataclass(frozen=True)
class Evidence:
    bench: Bench
    target: TargetSpec
    traffic: Sequence[Features]
    reference: Sequence[Features]
    other_thinking: Sequence[Features]
    """Replies to some of the traffic, with the thinking switch turned the other way."""
    trained_context: int | None
    doubts: Sequence[Finding]
    """Signs that the head was trained for another target."""
    distill: str
    """A `distill` command for this target and traffic."""
    retrain: str
    """The same, continuing this head."""
