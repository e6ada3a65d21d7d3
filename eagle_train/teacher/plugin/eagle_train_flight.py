"""Hands the connector's files to trainers on other machines, over Arrow Flight.

It runs in vLLM's API server, as `--middleware eagle_train_flight.Announcer`, and needs pyarrow there. It takes that
server's host, keys and certificate. A flight is one request's file, as bytes; a client names the request, never a path.
"""

import fcntl
import hashlib
import hmac
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

STATES_HEADER, ADDRESS_VARIABLE = "x-eagle-train-states", "EAGLE_TRAIN_STATES_ADDRESS"
SCHEMA = pa.schema([pa.field("bytes", pa.uint8(), nullable=False)])
PIECE_BYTES, BATCH_BYTES = 32 << 20, 1 << 20
"""A piece is one call, so that a short deadline can tell a stalled transfer from a long one."""
SECONDS_IN_A_CALL = 5.0
NAME, SUFFIX = re.compile(r"\w[\w.:-]{0,199}", re.ASCII), ".safetensors.lock"
NOT_HERE = "no states of that request are here"


def being_written(lock: Path) -> bool:
    """The connector holds the lock from a request's start until its file is whole."""
    with lock.open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _free(lock: Path) -> None:
    """The last close gives the memory back. That is slow for gigabytes, so no client waits for it."""
    with suppress(FileNotFoundError):
        file = lock.with_suffix("").open("rb")
        lock.with_suffix("").unlink(missing_ok=True)
        threading.Timer(0.02, file.close).start()
    lock.unlink(missing_ok=True)


def sweep(folder: Path, seconds: float) -> None:
    """Free what has been neither written to nor asked for in that time, whichever server left it."""
    for lock in folder.glob(f"*{SUFFIX}"):
        with suppress(OSError, ValueError):  # It was freed meanwhile, or is another user's.
            if not being_written(lock):
                latest = max(path.stat().st_mtime for path in (lock, lock.with_suffix("")) if path.exists())
                if time.time() - latest > seconds:
                    _free(lock)


def _uri(tls: bool, address: str) -> str:
    return f"grpc+{'tls' if tls else 'tcp'}://{address}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _KeyCheck(flight.ServerMiddlewareFactory):
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [hashlib.sha256(f"Bearer {key}".encode()).digest() for key in keys]

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        given = hashlib.sha256(headers.get("authorization", [""])[0].encode()).digest()
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            raise flight.FlightUnauthenticatedError("the API key is wrong")


class StatesService(flight.FlightServerBase):
    def __init__(self, uri: str, folder: Path, keys: Sequence[str], seconds: float, **tls: Any) -> None:
        """It listens at once. States that nobody asks for are freed after `seconds`."""
        self._folder, self._stopped, self._pieces_sent = folder, threading.Event(), 0
        super().__init__(uri, middleware={"key": _KeyCheck(keys)}, **tls)
        threading.Thread(target=self._keep_sweeping, args=(seconds,), daemon=True).start()

    def _keep_sweeping(self, seconds: float) -> None:
        while not self._stopped.is_set():
            sweep(self._folder, seconds)
            self._stopped.wait(seconds / 10)

    def shutdown(self) -> None:
        self._stopped.set()
        super().shutdown()

    def _asked_for(self, request: bytes) -> Path:
        """Its lock, whose time says when a client last wanted it. vLLM adds eight characters to a request's id."""
        if NAME.fullmatch(name := request.decode("latin-1")):
            exact = self._folder / f"{name}{SUFFIX}"
            for lock in [exact] if exact.exists() else self._folder.glob(f"{name}-{'?' * 8}{SUFFIX}"):
                os.utime(lock)
                return lock
        raise KeyError(NOT_HERE)

    def get_flight_info(self, context: Any, descriptor: Any) -> Any:
        """Its size is -1 if the file is still not whole after a few seconds. Its metadata then lets a client tell
        a server that is busy with others from one that hangs."""
        lock, began = self._asked_for(descriptor.command or b""), time.monotonic()
        try:
            while being_written(lock):
                if (waited := time.monotonic() - began) > SECONDS_IN_A_CALL:
                    return flight.FlightInfo(
                        SCHEMA, descriptor, [], -1, -1, app_metadata=str(self._pieces_sent)
                    )
                time.sleep(min(0.001 + waited / 4, 0.1))
                os.utime(lock)
            size = lock.with_suffix("").stat().st_size
        except FileNotFoundError:
            _free(lock)
            raise KeyError(NOT_HERE) from None
        name = lock.name.removesuffix(SUFFIX)
        pieces = [
            flight.FlightEndpoint(f"{name} {start}", [], app_metadata=str(min(PIECE_BYTES, size - start)))
            for start in range(0, size, PIECE_BYTES)
        ]
        return flight.FlightInfo(SCHEMA, descriptor, pieces, size, size)

    def do_get(self, context: Any, ticket: Any) -> Any:
        """The stream holds a map of the piece, and is sent without Python."""
        name, _, start = ticket.ticket.partition(b" ")
        lock, first = self._asked_for(name), int(start)
        with lock.with_suffix("").open("rb") as file:
            size = min(PIECE_BYTES, os.fstat(file.fileno()).st_size - first)
            mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=first)
        mapped.madvise(mmap.MADV_SEQUENTIAL)
        piece = pa.py_buffer(mapped)
        self._pieces_sent += 1
        table = pa.table([pa.Array.from_buffers(pa.uint8(), piece.size, [None, piece])], schema=SCHEMA)
        return flight.RecordBatchStream(table.to_reader(BATCH_BYTES))

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        """The only one frees a file."""
        if action.type != "free":
            raise NotImplementedError(action.type)
        if not being_written(lock := self._asked_for(action.body.to_pybytes())):
            _free(lock)
        return []


def _tls(args: Any) -> dict[str, Any]:
    if not args.ssl_certfile:
        return {}
    pair = Path(args.ssl_certfile).read_bytes(), Path(args.ssl_keyfile or args.ssl_certfile).read_bytes()
    clients = Path(args.ssl_ca_certs).read_bytes() if args.ssl_cert_reqs else None
    return {"tls_certificates": [pair], "verify_client": bool(clients), "root_certificates": clients}


class Announcer:
    """Starts the service with the API server, and says in a header of each answer where it listens.

    That is at the address on which the request arrived, which behind a Kubernetes Service is the pod's own.
    """

    def __init__(self, app: Callable[..., Any]) -> None:
        self._app = app

    def _listen(self, state: Any) -> None:
        args, config = state.args, state.vllm_config
        settings = config.kv_transfer_config.kv_connector_extra_config
        if not (keys := [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]):
            raise ValueError("States give the prompts away, so they need a key. Set VLLM_API_KEY.")
        if args.uds:
            raise ValueError("They need a TCP address. Give --host in place of --uds.")
        self._port, self._tls = settings["network"]["port"], _tls(args)
        # A machine's API servers share the folder, so one of them serves a given port for all.
        if not (self._port and config.parallel_config._api_process_rank):
            uri = _uri(bool(self._tls), _address(args.host or "0.0.0.0", self._port))
            folder, seconds = Path(settings["shared_storage_path"]), settings["network"]["waiting_seconds"]
            try:
                self._service = StatesService(uri, folder, keys, seconds, **self._tls)
            except pa.ArrowException as error:
                raise ValueError(
                    f"Port {self._port} may be taken: choose another server.states_port. {error}"
                ) from None
            self._port = self._service.port

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def announcing(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                address = os.environ.get(ADDRESS_VARIABLE) or _address(scope["server"][0], self._port)
                header = STATES_HEADER.encode(), _uri(bool(self._tls), address).encode()
                message = message | {"headers": [*message.get("headers", ()), header]}
            await send(message)

        if scope["type"] == "lifespan":
            try:
                self._listen(scope["app"].state)
            except Exception as error:  # uvicorn would start in spite of it.
                await send(
                    {"type": "lifespan.startup.failed", "message": f"States cannot be served. {error}"}
                )
                return
        await self._app(scope, receive, announcing)
