"""The recipe's `traffic` section."""

from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from eagle_train.recipe.moments import moment
from eagle_train.recipe.section import Section


class FieldMap(Section):
    """Where a home-made log keeps each part. Values are column names or dotted paths, such as `req.turns`."""

    messages: str | None = None
    """The list of messages."""
    role: str | None = None
    """Within each of those messages, the speaker."""
    content: str | None = None
    """Within each of those messages, the text."""
    system: str | None = None
    """The system prompt."""
    prompt: str | None = None
    """The user's text. It follows `messages` if both are set."""
    reply: str | None = None
    """The logged reply."""
    tools: str | None = None
    """The tool schemas."""
    parameters: str | None = None
    """An object of sampling settings and `chat_template_kwargs`. Without it, the row's own top level."""
    session: str | None = None
    """The conversation's id."""
    time: str | None = None
    """When the request was made. Without it, a field with a [usual name](traffic.md#times)."""

    @model_validator(mode="after")
    def _names_the_request(self) -> Self:
        if not (self.messages or self.prompt) and any(self.model_dump().values()):
            raise ValueError("a field mapping needs `messages` or `prompt`")
        return self


class TrafficSettings(Section):
    limit: int | None = Field(None, ge=1)
    """Use at most this many conversations, sampled fairly from all the traffic (`--limit`)."""
    since: str | None = None
    """Use only requests from then on: a date, a time, or an age such as `7d` (`--since`)."""
    until: str | None = None
    """Use only requests from before then (`--until`)."""
    max_turns: int | None = Field(None, ge=1)
    """Take at most this many turns from one conversation, sampled from its whole length."""
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """How often an epoch uses a source, by traffic argument, file name or glob. Other sources count once."""
    keep_replies: bool | str = False
    """Keep logged replies in place of new ones: true, or a glob that the logged model name must match."""
    redact: bool = False
    """Replace secrets, e-mail addresses, phone and card numbers before anything is stored or sent."""
    fields: FieldMap = FieldMap()
    """The field mapping for home-made logs."""
    held_out_share: float = Field(0.05, gt=0, lt=0.5)
    """The share of conversations in each of the validation and test splits."""
    held_out_cap: int = Field(200, ge=1)
    """The most conversations in each of those splits."""

    @field_validator("since", "until")
    @classmethod
    def _is_a_moment(cls, text: str | None) -> str | None:
        if text is not None:
            moment(text, 0)
        return text
