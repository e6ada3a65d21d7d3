"""Fetch a request's file from the Arrow Flight service of the server that made it."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import certifi
import httpx
import numpy as np
import pyarrow as pa
from pyarrow import flight

from eagle_train.errors import InputError
from eagle_train.teacher.served.attempt import sign_of_work
from eagle_train.teacher.served.http import API_KEY_VARIABLE, Fault, Server, Transient, Unreachable

SECONDS_FOR_A_CALL = 30.0
"""A call brings one piece of a file at most."""
STREAMS = 4
"""Pieces under way from one server, over all fetches. With more, a slow link would finish none of them in time."""
CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.bdp_probe", 0),
]
GONE, STALLED = "the server no longer has the request's states", "the server's states did not come in time"

_idle: WeakKeyDictionary[Server, dict[str, list[Any]]] = WeakKeyDictionary()
"""Connections, by address. Each carries one fetch at a time, and they close when their server is dropped."""
_turns: WeakKeyDictionary[Server, threading.Semaphore] = WeakKeyDictionary()


@dataclass(frozen=True)
class Remote:
    """States that wait on a server's machine."""

    server: Server
    uri: str
    """Of the very machine that answered. The server's URL may stand for several."""
    request: str

    def _connect(self) -> Any:
        url, tls = httpx.URL(self.server.url), {}
        if self.uri.startswith("grpc+tls://"):
            roots = Path(os.environ.get("SSL_CERT_FILE") or certifi.where()).read_bytes()
            tls = {"tls_root_certs": roots, "override_hostname": url.host}
        elif url.scheme == "https" or not self.uri.startswith("grpc+tcp://"):
            raise InputError(
                f"{url} offers its states at {self.uri}, without TLS",
                "Give vLLM itself --ssl-certfile and --ssl-keyfile, or reach it by http:// on a private network.",
            )
        # Once glibc has freed a block this large, it stops handing gRPC's buffers back to the kernel after each use.
        np.empty(30 << 20, np.uint8)
        return flight.connect(self.uri, generic_options=CHANNEL, **tls)

    @contextmanager
    def _connection(self) -> Iterator[tuple[Any, Any]]:
        """A client, and the options of its calls. One that failed is not used again, as gRPC would back off."""
        if self.server.closed:
            raise Fault("the run has stopped")
        idle = _idle.setdefault(self.server, {}).setdefault(self.uri, [])
        key = f"Bearer {os.environ.get(API_KEY_VARIABLE, '')}".strip()
        seconds = min(SECONDS_FOR_A_CALL, self.server.settings.timeout)
        options = flight.FlightCallOptions(timeout=seconds, headers=[(b"authorization", key.encode())])
        try:
            try:
                client = idle.pop()
            except IndexError:
                client = self._connect()
            yield client, options
        except flight.FlightUnauthenticatedError:
            raise InputError(
                f"The states port of {self.server.url}, {self.uri}, refuses our credentials",
                f"Set {API_KEY_VARIABLE} to its API key, and check that no other server has that port.",
            ) from None
        except flight.FlightUnavailableError:
            raise Unreachable("the server's states port cannot be reached") from None
        except flight.FlightTimedOutError:
            raise Transient(STALLED) from None
        except (pa.ArrowException, OSError):
            raise Transient(GONE) from None
        idle.append(client)

    def _once_written(self) -> Any:
        deadline = time.monotonic() + self.server.settings.timeout
        descriptor, sent = flight.FlightDescriptor.for_command(self.request), None
        with self._connection() as (client, options):
            while (info := client.get_flight_info(descriptor, options)).total_bytes < 0:
                if time.monotonic() > deadline:
                    raise Transient(STALLED)
                if sent not in (None, info.app_metadata):
                    sign_of_work()
                sent = info.app_metadata
        return info

    @contextmanager
    def _turn(self) -> Iterator[None]:
        turns = _turns.setdefault(self.server, threading.Semaphore(STREAMS))
        while not turns.acquire(timeout=SECONDS_FOR_A_CALL / 2):
            self._once_written()  # The server frees a file that nobody asks for.
        try:
            yield
        finally:
            turns.release()

    def _fill(self, rest: np.ndarray, piece: Any) -> None:
        with self._turn(), self._connection() as (client, options):
            for chunk in client.do_get(piece.ticket, options):
                part = chunk.data.column(0).to_numpy()
                rest[: len(part)] = part
                rest = rest[len(part) :]
        if len(rest):
            raise Transient(GONE)

    def _free(self) -> None:
        with suppress(Fault), self._connection() as (client, options):  # Else the server does so in time.
            list(client.do_action(("free", self.request.encode()), options))

    def fetch(self) -> np.ndarray:
        """The file's bytes, which the server then frees."""
        info = self._once_written()
        data = np.empty(info.total_bytes, np.uint8)
        parts = np.split(data, np.cumsum([int(piece.app_metadata) for piece in info.endpoints]))
        try:
            with ThreadPoolExecutor(STREAMS) as streams:
                for _ in (streams.map if len(info.endpoints) > 1 else map)(self._fill, parts, info.endpoints):
                    sign_of_work()
        except (
            Fault
        ):  # Its file would hold up other requests. The server may be hung, so nobody waits for this.
            threading.Thread(target=self._free, daemon=True).start()
            raise
        self._free()
        return data

    def discard(self) -> None:
        with suppress(Fault):
            self._once_written()
            self._free()
