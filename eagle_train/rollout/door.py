"""The client of a server's `eagle_train_door`."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from eagle_train.errors import EagleTrainError, InputError
from eagle_train.recipe.model import ServerSettings
from eagle_train.teacher.plugin.eagle_train_door import KEY_VARIABLE, PIECE_BYTES, PREFIX, PROTOCOL
from eagle_train.teacher.served.http import Server

SECONDS_FOR_A_CALL = 300.0


class Declined(EagleTrainError):
    """The server did not do what was asked, or did not say that it had."""


class Door(Server):
    """The server's other routes keep their own key."""

    def __init__(self, url: str) -> None:
        super().__init__(url, ServerSettings(timeout=SECONDS_FOR_A_CALL, retries=2))
        self.state: dict[str, Any] = {}
        """Empty if the server has no door."""

    def _call(self, method: str, action: str, content: bytes = b"", **query: Any) -> dict[str, Any] | None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        try:
            response = self._client.request(
                method,
                f"{PREFIX}/{action}",
                params=query,
                content=content,
                headers={b"Authorization": f"Bearer {key}".strip().encode()},
            )
            answer = response.json() if response.status_code in (200, 400, 409, 413, 422) else None
        except (httpx.HTTPError, ValueError):
            raise Declined(
                f"{self.url} cannot be reached, or its answer was cut off", "Check that vLLM runs there."
            ) from None
        if response.status_code in (401, 403):
            raise InputError(
                f"{self.url} refuses our key", f"Set {KEY_VARIABLE} to the one that it was started with."
            )
        if response.status_code == 404 and not action:
            return None
        if not response.is_success or not isinstance(answer, dict):
            why = (
                isinstance(answer, dict) and answer.get("refusal")
            ) or f"it answered HTTP {response.status_code}"
            raise Declined(f"{self.url} declined: {why}", "Its log may say more.")
        return answer

    def look(self) -> None:
        try:
            self.state = self._call("GET", "") or {}
        except Declined as error:
            raise InputError(error.cause, error.fix) from None
        if self.state and self.state.get("protocol") != PROTOCOL:
            cause = f"{self.url} was started with the serve line of another release of eagle-train"
            raise InputError(cause, "Deploy with that release, or restart it with today's line.")

    def ask(self, action: str, content: bytes = b"", **query: Any) -> dict[str, Any]:
        """Only the server that `look` met will do it."""
        return self._call("POST", action, content, instance=self.state["instance"], **query) or {}

    def send(self, files: Mapping[str, Path]) -> str:
        """Returns the upload's name."""
        upload = secrets.token_hex(16)
        for name, path in files.items():
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    self.ask("piece", piece, upload=upload, name=name, offset=file.tell() - len(piece))
        return upload
