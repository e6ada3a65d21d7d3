"""One vLLM server: HTTP with retries. The server's own messages may quote traffic, so none is passed on."""

import os
from pathlib import Path
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from eagle_train.errors import InputError
from eagle_train.recipe.model import ServerSettings
from eagle_train.teacher.plugin.eagle_train_flight import STATES_HEADER

API_KEY_VARIABLE = "VLLM_API_KEY"
FIRST_WAIT, LONGEST_WAIT = 1.0, 30.0


class Fault(Exception):
    """One request failed. The text is a fixed phrase."""


class Transient(Fault):
    """Another attempt may succeed."""


class Unreachable(Transient):
    """Nothing listens there."""


class Refused(Fault):
    """The server does not take this request."""


class Server:
    def __init__(self, url: str, settings: ServerSettings) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("A --server is not an HTTP URL", "Write it as http://HOST:PORT.")
        if address.userinfo:
            raise InputError(
                "A --server URL holds a password, which would be stored", f"Set {API_KEY_VARIABLE} instead."
            )
        self.url, self.settings = str(address), settings
        self.model = ""
        self.states_folder: Path | None = None
        self.lost = False
        """It has stopped answering, and others have taken over."""
        key = os.environ.get(API_KEY_VARIABLE)
        self._client = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=settings.concurrency, keepalive_expiry=2
            ),
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),
        )

    def close(self) -> None:
        self._client.close()

    def _once(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        if self._client.is_closed:
            raise Fault("the run has stopped")
        try:
            if body is None:
                response = self._client.get(path)
            else:
                response = self._client.post(path, json={"model": self.model, **body})
        except (httpx.ConnectError, httpx.ConnectTimeout):
            raise Unreachable("the server cannot be reached") from None
        except httpx.TimeoutException:
            raise Transient("the server did not answer in time") from None
        except httpx.HTTPError:
            raise Transient("the server's answer was cut off") from None
        status = response.status_code
        if status in (401, 403):
            raise InputError(
                f"{self.url} refuses our credentials (HTTP {status})",
                f"Set {API_KEY_VARIABLE} to its API key.",
            )
        if status >= 300:
            fault = Transient if status in (408, 429) or status >= 500 else Refused
            raise fault(f"the server answered HTTP {status}")
        return response

    def _parsed(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        response = self._once(path, body)
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise Transient("the server's answer is not whole JSON")
        return answer | {STATES_HEADER: response.headers.get(STATES_HEADER)}

    def json(
        self, path: str, body: dict[str, Any] | None = None, *, retries: int | None = None
    ) -> dict[str, Any]:
        """GET, or POST if there is a body."""
        retrying = Retrying(
            retry=retry_if_exception_type(Transient),
            stop=stop_after_attempt(1 + (self.settings.retries if retries is None else retries)),
            wait=wait_random_exponential(FIRST_WAIT, LONGEST_WAIT, min=FIRST_WAIT / 2),
            reraise=True,
        )
        return retrying(self._parsed, path, body)

    def text(self, path: str) -> str:
        return self._once(path, None).text

    def version(self) -> str | None:
        try:
            return str(self.json("/version", retries=0)["version"])
        except (Fault, KeyError, InputError):
            return None
