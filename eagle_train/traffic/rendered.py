"""Prompts that were logged after templating.

They are replayed as logged. Reading them back into messages serves only to fold and to show them.
"""

import re
from functools import lru_cache
from itertools import islice

from eagle_train.records import Message
from eagle_train.traffic.entry import Entry
from eagle_train.traffic.messages import ROLES, assistant, read_tools
from eagle_train.traffic.parts import tool_call, tool_result
from eagle_train.traffic.skips import Unusable
from eagle_train.traffic.values import nested_or_text

MOST_TURNS = 20_000
_OPENERS = re.compile(
    "|".join(
        (
            r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)",  # ChatML, Phi-4
            r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>\n{0,2}",  # Llama
            r"(?:<start_of_turn>|<\|turn>)(\w+)\n",  # Gemma
            r"<\|im_\w+\|>(\w+)<\|im_middle\|>",  # Kimi
            r"<\|start\|>(\w+)(?:<\|message\|>)?",  # gpt-oss
            r"<\|start_of_role\|>(\w+)<\|end_of_role\|>",  # Granite
            r"<[|｜]((?i:system|user|assistant|observation))[|｜]>\n?",  # DeepSeek, GLM, Phi-3
            r"\[(/?INST)\]",  # Mistral
        )
    )
)
_CLOSER = re.compile(
    r"(?:<[|｜][^<>\s]{0,20}(?:end|eo[tm]|return)[^<>\s]{0,20}[|｜]>|<end_of_turn>|<turn\|>|</s>)\s*\Z"
)
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</?s>|<bos>|<end_of_turn>|\[gMASK\]|<sop>")
_MEDIA = re.compile(r"<\|(?:image|image_pad|video_pad|vision_start|audio_pad)\|>|<start_of_image>")


def _role(opener: re.Match[str]) -> str:
    name = opener[opener.lastindex or 0].lower()
    return {"inst": "user", "/inst": "assistant"}.get(name) or ROLES.get(name, "tool")


def _openers(text: str) -> list[re.Match[str]]:
    if len(openers := list(islice(_OPENERS.finditer(text), MOST_TURNS + 1))) > MOST_TURNS:
        raise Unusable("too_long")
    return openers


def is_rendered(text: str) -> bool:
    """Whether `text` opens with a template's token and has another. A question may merely mention one."""
    first = _OPENERS.match(text := text.lstrip()) or _SPECIAL_TOKEN.match(text)
    return first is not None and any(
        pattern.search(text, first.end()) for pattern in (_OPENERS, _SPECIAL_TOKEN)
    )


def is_cut(prompt: str) -> bool:
    """Whether a templated prompt stops before the assistant's turn opens."""
    roles = list(map(_role, _openers(prompt)))
    return ("user" in roles or "system" in roles) and roles[-1] != "assistant"


@lru_cache(maxsize=1)
def reply_starts(text: str) -> list[int]:
    """Where the text of each assistant message begins."""
    return [opener.end() for opener in _openers(text) if _role(opener) == "assistant"]


def _unclosed(body: str) -> str:
    return body[:-80] + _CLOSER.sub("", body[-80:])


def _take(tag: str, text: str) -> tuple[list[str], str]:
    """The contents of each `tag` element, and the text around them."""
    before, *pieces = text.split(f"<{tag}>")
    if not pieces:
        return [], text
    insides, _, afters = zip(*(piece.partition(f"</{tag}>") for piece in pieces), strict=True)
    return [inside.strip() for inside in insides], (before + "".join(afters)).strip()


def parse_reply(text: str) -> Message:
    thoughts, text = _take("think", text)
    blocks, rest = _take("tool_call", text)
    calls = [nested_or_text(block) for block in blocks]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        return assistant(text, "".join(thoughts))
    return assistant(
        rest, "".join(thoughts), [tool_call(call["name"], call.get("arguments")) for call in calls]
    )


def _add_turn(entry: Entry, role: str, body: str) -> None:
    if role == "assistant":
        entry.messages.append(parse_reply(body))
        return
    if role == "system":
        blocks, body = _take("tools", body)
        tools = [nested_or_text(line) for block in blocks for line in block.splitlines()]
        entry.tools = entry.tools or read_tools([tool for tool in tools if isinstance(tool, dict)])
    results, body = _take("tool_response", body)
    entry.messages += map(tool_result, results)
    if body or (role != "system" and not results):
        entry.messages.append(tool_result(body) if role == "tool" else {"role": role, "content": body})


def from_rendered(prompt: str | list[int], reply: str | None) -> Entry:
    entry = Entry([], rendered=prompt, rendered_reply=reply or None)
    if isinstance(prompt, list):
        if not prompt or not all(type(token) is int and token >= 0 for token in prompt):
            raise Unusable("bad_shape")
        _add_turn(entry, "user", " ".join(map(str, prompt)))
    elif _MEDIA.search(prompt):
        raise Unusable("images")
    elif is_rendered(prompt) and any(_role(opener) == "user" for opener in _OPENERS.finditer(prompt)):
        openers = _openers(prompt)
        _add_turn(entry, "system", _SPECIAL_TOKEN.sub("", prompt[: openers[0].start()]).strip())
        for opener, end in zip(
            openers, [*(later.start() for later in openers[1:]), len(prompt)], strict=True
        ):
            if end < len(prompt) or _role(opener) != "assistant":
                _add_turn(entry, _role(opener), _unclosed(prompt[opener.end() : end]))
    else:
        _add_turn(entry, "user", prompt)
    if reply:
        entry.messages.append(parse_reply(reply))
    return entry


def from_text(text: str, reply: str | None = None) -> Entry:
    """A prompt that is either a user's words or already rendered, perhaps with its last reply."""
    if not is_rendered(text):
        return Entry([{"role": "user", "content": text}, *([assistant(reply)] if reply else [])])
    if is_cut(text):
        # It lacks the assistant's opening, so only its messages, templated afresh, make a prompt.
        entry = from_rendered(text, reply)
        entry.rendered = entry.rendered_reply = None
        return entry
    start = max(reply_starts(text), default=len(text))
    if not reply and (last := _unclosed(text[start:])) != text[start:]:
        return from_rendered(text[:start], last)
    return from_rendered(text, reply)


def overlap(entry: Entry, prompt: str) -> int:
    """How much of the entry's text a rendered prompt shows, or 0 if it lacks a message of the user's."""
    count = 0
    for message in reversed(entry.messages):
        shown = message["content"].strip() in prompt
        if not shown and message["role"] == "user":
            return 0
        count += shown + len(message["content"]) * shown
    return count
