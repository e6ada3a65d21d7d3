"""The recipe's `traffic` section."""

from pydantic import Field

from eagle_train.recipe.section import Section


class TrafficSettings(Section):
    limit: int | None = Field(None, ge=1)
    """Use at most this many conversations, sampled fairly from all the traffic (`--limit`)."""
    held_out_share: float = Field(0.05, gt=0, lt=0.5)
    """The share of conversations in each of the validation and test splits."""
    held_out_cap: int = Field(200, ge=1)
    """The most conversations in each of those splits."""
