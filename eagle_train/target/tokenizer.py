"""The target's tokenizer and chat template."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from eagle_train.errors import InputError, first_line
from eagle_train.records import RENDERED_CONSTRAINTS, Message
from eagle_train.target.shown import shown_message, shown_tool, without_developer
from eagle_train.target.spec import TargetSpec


class TemplateError(Exception):
    """The chat template refused a conversation. Its own message may quote traffic, so it is dropped."""


class GrowingText:
    """Decodes a reply as it grows, giving each piece of its text once."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode, self._given = decode, 0

    def more(self, ids: Sequence[int], *, whole: bool) -> str:
        """Until the reply is `whole`, a character that is split between tokens waits for its last."""
        text = self._decode(ids)
        piece = (text if whole else text.rstrip("\ufffd"))[self._given :]
        self._given += len(piece)
        return piece


class Tokenizer:
    def __init__(self, spec: TargetSpec, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        repository = spec.repository
        settings = repository.json("tokenizer_config.json", optional=True)
        if settings.get("auto_map") and not trust_remote_code and not repository.find("tokenizer.json"):
            raise InputError(
                f"The tokenizer of {repository} is code in the model's own files",
                "Read that code, then pass --trust-remote-code. With --server, no local tokenizer is needed.",
            )
        if not (settings or repository.find("tokenizer.json")):
            raise InputError(
                f"{repository} has no tokenizer", "Give --target the whole model, or use --server."
            )
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                repository.name, revision=repository.revision, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"Cannot load the tokenizer of {repository}: {first_line(error)}",
                "Give --target the whole model, or use --server.",
            ) from error
        # The context is checked elsewhere. Under a rope override, the tokenizer would warn of a wrong one.
        self._tokenizer.model_max_length = sys.maxsize
        self._name = str(repository)
        eos = self._tokenizer.eos_token_id
        self.stop_ids = frozenset(spec.stop_ids) | ({eos} if eos is not None else set())

    def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        switches: dict[str, Any],
        *,
        prompt: bool = True,
    ) -> list[int]:
        options = {
            "tools": list(map(shown_tool, tools)) if tools else None,
            "add_generation_prompt": prompt and switches.get("add_generation_prompt", True),
            "tokenize": "add_special_tokens" not in switches,
            "return_dict": False,
        }
        switches = {name: value for name, value in switches.items() if name not in RENDERED_CONSTRAINTS}
        try:
            if any(message["role"] == "developer" for message in messages) and not self._has_developer(tools):
                messages = without_developer(messages)
            made = self._tokenizer.apply_chat_template(
                list(map(shown_message, messages)), **(switches | options)
            )
            return self.encode(made, special=True) if isinstance(made, str) else list(made)
        except Exception as error:  # A template is a program, and can raise anything.
            if self._tokenizer.chat_template is None and "chat_template" in str(error):
                raise InputError(
                    f"{self._name} has no chat template", "Use the instruction-tuned model."
                ) from None
            raise TemplateError from None

    def _has_developer(self, tools: list[dict[str, Any]] | None) -> bool:
        template = self._tokenizer.chat_template and self._tokenizer.get_chat_template(tools=tools or None)
        return any(f"{quote}developer{quote}" in (template or "") for quote in "'\"")

    def encode(self, text: str, special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def ends_reply(self, reply: list[int], stop: Sequence[str] | None) -> bool:
        """Whether the reply's last token is a stop token, or completes a stop string."""
        if reply[-1] in self.stop_ids:
            return True
        # A token holds at least one byte.
        tail = self.decode(reply[-max(len(text.encode()) for text in stop) - 1 :]) if stop else ""
        return any(text and text in tail for text in stop or ())
