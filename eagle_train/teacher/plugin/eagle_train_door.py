"""The routes by which `eagle-train deploy` reaches the workers. They take a key of their own.

It runs in vLLM's API server, as `--middleware eagle_train_door.Door`. vLLM's own `/collective_rpc` would do, but it
comes with all the development routes, takes no key, and calls any method of a worker.
"""

import hashlib
import hmac
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import psutil

PREFIX, KEY_VARIABLE, PROTOCOL = "/eagle-train/head", "EAGLE_TRAIN_DEPLOY_KEY", 1
FILES = "model.safetensors", "mask_embedding.pt"
PIECE_BYTES, MOST_BYTES = 8 << 20, 1 << 37
"""The engine waits while its workers take a piece."""
SECONDS_TO_IMPORT = 2
"""vLLM reads no weights sooner, and a process's start is known only to a second."""
HIDDEN = "YOUR_SECRET"
_TOKEN = re.compile("[0-9a-f]{32,64}")


class Refusal(Exception):
    """An HTTP status, and why."""


def _digest(path: Path) -> str | None:
    """Unknown if the file has changed since the server began, since either version may have been loaded."""
    if not path.is_file() or path.stat().st_ctime > psutil.Process().create_time() + SECONDS_TO_IMPORT:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


async def _body(receive: Any) -> bytes:
    body, more = bytearray(), True
    while more:
        message = await receive()
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > PIECE_BYTES or message["type"] == "http.disconnect":
            raise Refusal(413, "the piece is too large, or was cut off")
    return bytes(body)


class Door:
    def __init__(self, app: Callable[..., Any]) -> None:
        self._app = app

    async def _ask(self, *arguments: Any) -> list[dict[str, Any]]:
        """Every worker of every engine. `collective_rpc` itself would answer only for the first engine."""
        core = self._state.engine_client.engine_core
        engines = await core.call_utility_all_async(
            "collective_rpc", "eagle_train_head", None, arguments, None
        )
        answers = [answer for workers in engines for answer in workers]
        if error := next((answer["error"] for answer in answers if "error" in answer), None):
            raise Refusal(422, error)
        return answers

    async def _begin(self, state: Any) -> None:
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        if not (key := os.environ.get(KEY_VARIABLE, "").strip()) or key == HIDDEN:
            raise ValueError(f"Set {KEY_VARIABLE} to a secret.")
        self._state, self._key = state, f"Bearer {key}".encode()
        if not (
            state.vllm_config.speculative_config
            and (draft := state.vllm_config.speculative_config.draft_model_config)
        ):
            raise ValueError("The server has no draft.")
        # They are read now, since the folder may later hold another head.
        config = get_hf_file_to_dict("config.json", draft.model, draft.revision)
        is_own = draft.model != state.vllm_config.model_config.model
        await self._ask("begin", config, _digest(Path(draft.model, FILES[0])) if is_own else None)

    def _arguments(self) -> list[str]:
        args, words = self._state.args, sys.argv[1:]
        for secret in (*(args.api_key or ()), args.hf_token):
            if isinstance(secret, str) and secret:
                words = [
                    word.removesuffix(secret) + HIDDEN if secret in (word, word.partition("=")[2]) else word
                    for word in words
                ]
        return words

    async def _described(self) -> dict[str, Any]:
        workers = await self._ask("state")
        return next(each for each in workers if each["drafts"]) | {
            "protocol": PROTOCOL,
            "instance": workers[0]["instance"],
            "on_trial": any(each["on_trial"] for each in workers),
            "digest": workers[0]["digest"] if len({each["digest"] for each in workers}) == 1 else None,
            "k": self._state.vllm_config.speculative_config.num_speculative_tokens,
            "target": self._state.vllm_config.model_config.model,
            "arguments": self._arguments(),
        }

    async def _swap(self, upload: str, digest: str) -> None:
        try:
            await self._ask("swap", upload, digest)
        except Refusal:
            await self._ask("restore")  # On the workers that did take it.
            raise
        finally:
            await self._ask("discard")

    async def _answer(self, scope: dict[str, Any], action: str, receive: Any) -> dict[str, Any]:
        if not hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._key):
            raise Refusal(401, "the key is wrong")
        now, query = await self._described(), dict(parse_qsl(scope["query_string"].decode("latin-1")))
        if (scope["method"], action) == ("GET", ""):
            return now
        if query.get("instance") != now["instance"]:
            raise Refusal(
                409,
                "it is not the server that answered before: it restarted, or is one of several behind this URL",
            )
        upload, offset = query.get("upload", ""), query.get("offset", "")
        match scope["method"], action:
            case "POST", "piece" if (
                _TOKEN.fullmatch(upload)
                and query.get("name") in FILES
                and re.fullmatch(r"[0-9]{1,12}", offset)
                and int(offset) < MOST_BYTES
            ):
                await self._ask("receive", upload, query["name"], int(offset), await _body(receive))
            case "POST", "swap" if _TOKEN.fullmatch(upload) and _TOKEN.fullmatch(query.get("digest", "")):
                if now["on_trial"] or now["obstacle"]:
                    raise Refusal(409, now["obstacle"] or "another deployment is under way")
                await self._swap(upload, query["digest"])
            case "POST", "keep" if not now["on_trial"] or query.get("digest") != now["digest"]:
                raise Refusal(409, "another deployment has changed its head meanwhile")
            case "POST", "restore" | "keep" | "discard":
                await self._ask(action)
            case "POST", "flush":
                with suppress(Exception):  # As when a connector is still moving some blocks.
                    return {
                        "flushed": await self._state.engine_client.reset_prefix_cache(
                            reset_running_requests=True
                        )
                    }
            case _:
                raise Refusal(400, "there is no such request")
        return {}

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "lifespan":
            try:
                await self._begin(scope["app"].state)
            except Exception as error:  # uvicorn would start in spite of it.
                await send(
                    {"type": "lifespan.startup.failed", "message": f"Heads cannot be deployed. {error}"}
                )
                return
        if scope["type"] != "http" or not path.startswith(PREFIX):
            await self._app(scope, receive, send)
            return
        try:
            status, answer = 200, await self._answer(scope, path.removeprefix(PREFIX).strip("/"), receive)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"refusal": refusal.args[1]}
        await send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [(b"content-type", b"application/json")],
            }
        )
        await send({"type": "http.response.body", "body": json.dumps(answer).encode()})
