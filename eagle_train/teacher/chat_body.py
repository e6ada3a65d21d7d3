"""A request as vLLM's chat endpoint takes it."""

from typing import Any

from eagle_train.records import PROMPT_SWITCHES, RENDERED_CONSTRAINTS, Message, calls_as_sent
from eagle_train.target.spec import TargetSpec

EFFORTS = "low", "medium", "high"
"""All that vLLM takes for gpt-oss."""


def _as_sent(message: Message) -> Message:
    sent = dict(message)
    if "reasoning_content" in message:
        sent["reasoning"] = message["reasoning_content"]
    if "tool_calls" in message:
        sent["tool_calls"] = calls_as_sent(message)
    return sent


def chat_body(
    target: TargetSpec, messages: list[Message], tools: list[dict[str, Any]] | None, switches: dict[str, Any]
) -> dict[str, Any]:
    own = {name: switches[name] for name in (*PROMPT_SWITCHES, *RENDERED_CONSTRAINTS) if name in switches}
    switches = {name: value for name, value in switches.items() if name not in own}
    body = {"messages": [_as_sent(message) for message in messages], "add_generation_prompt": True, **own}
    body |= ({"tools": tools} if tools else {}) | ({"chat_template_kwargs": switches} if switches else {})
    # gpt-oss has no template in vLLM, and reads it only here. Other targets would also start to think.
    if target.model_type == "gpt_oss" and switches.get("reasoning_effort") in EFFORTS:
        body["reasoning_effort"] = switches["reasoning_effort"]
    return body
