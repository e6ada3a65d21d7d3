"""Have the server render prompts, so that they are the very ids that it serves."""

import json
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from eagle_train.progress import log
from eagle_train.records import Message
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.chat_body import chat_body
from eagle_train.teacher.jobs import Renderer
from eagle_train.teacher.served.http import Fault, Refused, Server
from eagle_train.teacher.served.states import discard, locate

FIRST_COMPARED, THEN_EVERY = 2, 200
"""Of each kind of request, these are also sent to the chat endpoint, which costs a prefill."""
Rendering = Callable[[Renderer], list[int]]


def _ids(answer: dict[str, Any], key: str) -> list[int]:
    if not isinstance(ids := answer.get(key), list):
        raise Fault("the server's answer has no token ids")
    return ids


class ServerRenderer:
    def __init__(
        self,
        server: Server,
        target: TargetSpec,
        room: Callable[[int], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`room` holds room for the states that an extraction server writes for a prompt of so many tokens."""
        self.server, self.stop_ids, self.room = server, frozenset(target.stop_ids), room
        self._target = target
        self._lock = threading.Lock()
        self._agreed: Counter[str] = Counter()
        self._disagreed: set[str] = set()

    def encode(self, text: str, special: bool = False) -> list[int]:
        return _ids(self.server.json("/tokenize", {"prompt": text, "add_special_tokens": special}), "tokens")

    def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        switches: dict[str, Any],
        *,
        prompt: bool = True,
    ) -> list[int]:
        body = chat_body(self._target, messages, tools, switches)
        if not prompt:
            return _ids(self.server.json("/tokenize", body | {"add_generation_prompt": False}), "tokens")
        shown = {
            name: type(value) if isinstance(value, dict | list) else value for name, value in switches.items()
        }
        kind = repr([bool(tools), shown, sorted({(m["role"], key) for m in messages for key in m})])
        try:
            tokenized = _ids(self.server.json("/tokenize", body), "tokens")
        except Refused:
            with self.room(len(json.dumps(body)) // 2):
                if (served := self._from_chat_endpoint(body)) is None:
                    raise
            return served
        with self._lock:
            count = self._agreed[kind]
            if kind not in self._disagreed and count >= FIRST_COMPARED and count % THEN_EVERY:
                self._agreed[kind] += 1
                return tokenized
        with self.room(len(tokenized)):
            served = self._from_chat_endpoint(body) or tokenized
        with self._lock:
            if served == tokenized:
                self._agreed[kind] += 1
            else:
                if not self._disagreed:
                    log.warning(
                        "%s renders some prompts differently in /tokenize. The chat endpoint's ids are used.",
                        self.server.url,
                    )
                self._disagreed.add(kind)
        return served

    def _from_chat_endpoint(self, body: dict[str, Any]) -> list[int] | None:
        """None if it refuses. A server without a tool parser takes tools only with tool_choice none."""
        for choice in ({}, {"tool_choice": "none"}) if "tools" in body else ({},):
            try:
                answer = self.server.json(
                    "/v1/chat/completions",
                    body | choice | {"max_tokens": 1, "temperature": 0, "return_token_ids": True},
                )
            except Refused:
                continue
            discard(locate(answer, self.server))
            return _ids(answer, "prompt_token_ids")
        return None


class PooledRenderer(ServerRenderer):
    """Has whichever server is fit do the work."""

    def __init__(self, first: Server, target: TargetSpec, ask: Callable[[Rendering], list[int]]) -> None:
        super().__init__(first, target)
        self._ask = ask

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self._ask(lambda renderer: renderer.encode(text, special))

    def chat(self, *arguments: Any, **options: Any) -> list[int]:
        return self._ask(lambda renderer: renderer.chat(*arguments, **options))
