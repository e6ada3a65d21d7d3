"""States over the network: the real service, client and middleware, beside a stand-in for vLLM."""

import asyncio
import fcntl
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from pyarrow import flight as arrow_flight
from safetensors.torch import save_file

import eagle_train
from eagle_train.errors import InputError
from eagle_train.processes import free_port
from eagle_train.recipe.model import ServerSettings
from eagle_train.teacher.plugin import eagle_train_flight as plugin
from eagle_train.teacher.plugin.eagle_train_flight import STATES_HEADER, Announcer, StatesService
from eagle_train.teacher.served import attempt, flight, http, states
from eagle_train.teacher.served.flight import Remote
from eagle_train.teacher.served.http import Fault, Server, Transient, Unreachable
from eagle_train.teacher.served.states import discard, locate, take
from tests.support import tiny
from tests.support.mock_server import Mock, serving
from tests.support.runs import until

KEY, NAME, ROW_BYTES = "a-key", "cmpl-1-0-0123abcd", 2 * 4 * 1024


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(http, "FIRST_WAIT", 0.002)
    monkeypatch.setattr(plugin, "SECONDS_IN_A_CALL", 0.05)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "states").mkdir()
    return tmp_path / "states"


@pytest.fixture
def listen(stack, folder):
    def listen(folder=folder, seconds=60, kind=StatesService, keys=("another", KEY), port=0):
        service = kind(f"grpc+tcp://127.0.0.1:{port}", folder, keys, seconds)
        stack.callback(service.shutdown)
        return f"grpc+tcp://127.0.0.1:{service.port}"

    return listen


@pytest.fixture
def capture(target, tmp_path):
    def capture(*mocks, **settings):
        options = {
            "traffic": tiny.write_traffic(tmp_path / "chat.jsonl", tiny.conversations(10)),
            "max_tokens": 4,
        }
        urls, settings = [mock.url for mock in mocks], {f"server.{k}": v for k, v in settings.items()}
        return eagle_train.capture(
            target=target, out=tmp_path / "run", server=urls, settings=settings, **options
        )["data"]

    return capture


def remote(uri, name=NAME, url="http://127.0.0.1", **settings):
    return Remote(Server(url, ServerSettings(**settings)), uri, name)


def write(folder, rows=3, name=NAME, dtype=torch.bfloat16):
    expected = torch.randn(rows, 4, 1024, generator=torch.Generator().manual_seed(rows)).to(dtype)
    save_file({"token_ids": torch.arange(rows), "hidden_states": expected}, folder / f"{name}.safetensors")
    (folder / f"{name}.safetensors.lock").touch()
    return list(range(rows)), expected


def hold(stack, folder, name=NAME):
    """As the connector does, from a request's start until its file is whole."""
    lock = stack.enter_context((folder / f"{name}.safetensors.lock").open("a"))
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def stalling():
    """A service that begins to send, and then sends no more."""
    over = threading.Event()

    class Stalling(StatesService):
        def do_get(self, context, ticket):
            if not self.stalls():
                return super().do_get(context, ticket)
            return arrow_flight.GeneratorStream(plugin.SCHEMA, iter(over.wait, True))

        def stalls(self):
            return True

        def shutdown(self):
            over.set()
            super().shutdown()

    return Stalling


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (ROW_BYTES, torch.float32),
        (plugin.BATCH_BYTES, torch.float16),
        (plugin.PIECE_BYTES - 10 * ROW_BYTES, torch.bfloat16),
        (plugin.PIECE_BYTES, torch.bfloat16),
        (3 * plugin.PIECE_BYTES, torch.bfloat16),
    ],
)
def test_states_arrive_whole_and_are_freed(listen, folder, size, dtype):
    tokens, expected = write(folder, size // ROW_BYTES, dtype=dtype)
    place = remote(listen())
    assert torch.equal(take(place, tokens).states, expected) and not list(folder.iterdir())
    with pytest.raises(Transient, match="no longer has"):
        take(place, tokens)


def test_a_fetch_waits_for_the_writer_and_not_for_ever(listen, folder, stack):
    uri, lock = listen(), hold(stack, folder)
    with pytest.raises(Transient, match="in time"):
        take(remote(uri, timeout=1), [0, 1, 2])
    threading.Timer(0.3, lambda: (write(folder), lock.close())).start()
    assert len(take(remote(uri), [0, 1, 2]).states) == 3


@pytest.mark.parametrize("busy", [False, True])
def test_a_wait_behind_other_clients_is_no_hang(listen, folder, stack, busy):
    uri, lock, signs = listen(), hold(stack, folder), []

    def others():
        for _ in range(6):
            time.sleep(0.1)
            if busy:
                take(remote(uri, "other"), write(folder, name="other")[0])
        lock.close()

    threading.Thread(target=others).start()
    stack.callback(
        attempt.current.reset, attempt.current.set(SimpleNamespace(sign_of_work=lambda: signs.append(1)))
    )
    discard(remote(uri))
    assert bool(signs) == busy and not list(folder.iterdir())


def test_each_request_is_fetched_from_the_server_that_answered_it(listen, tmp_path):
    """As behind one Service. At a stop string, vLLM names no file."""
    server, pods = Server("http://127.0.0.1", ServerSettings()), []
    for rows, request, name in (3, "cmpl-1", NAME), (5, "chatcmpl-1", "chatcmpl-1-0123abcd"):
        (folder := tmp_path / request).mkdir()
        pods.append(({"id": request, STATES_HEADER: listen(folder)}, *write(folder, rows, name)))
    for answer, tokens, expected in pods:
        assert torch.equal(take(locate(answer, server), tokens).states, expected)


@pytest.mark.parametrize("key", [None, "", "a-ke", "a-key2"])
def test_every_call_needs_the_key(listen, folder, monkeypatch, key):
    uri, (tokens, _) = listen(), write(folder)
    monkeypatch.delenv("VLLM_API_KEY") if key is None else monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(InputError, match="refuses our credentials"):
        take(remote(uri), tokens)
    with arrow_flight.connect(uri, generic_options=flight.CHANNEL) as client:
        with pytest.raises(arrow_flight.FlightUnauthenticatedError):
            client.do_get(arrow_flight.Ticket(f"{NAME} 0"))
        with pytest.raises(arrow_flight.FlightUnauthenticatedError):
            list(client.do_action(("free", NAME.encode())))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("name", ["../beside", "{tmp}/beside", "*", "cmpl", "cmpl-1", ""])
def test_only_a_whole_request_id_names_a_file(listen, folder, tmp_path, name):
    write(folder), write(tmp_path, name="beside")
    with pytest.raises(Transient, match="no longer has"):
        take(remote(listen(), name.format(tmp=tmp_path)), [0, 1, 2])
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_leftovers_are_freed_and_nothing_else(listen, folder, stack):
    for name in "left", "running", "new", "model":
        write(folder, name=name)
    (folder / "model.safetensors.lock").unlink()
    (folder / "unwritten.safetensors.lock").touch()
    hold(stack, folder, "running")
    for path in set(folder.iterdir()) - {folder / "new.safetensors"}:
        os.utime(path, (time.time() - 100,) * 2)
    plugin.sweep(folder, 60)
    assert {path.name.partition(".")[0] for path in folder.iterdir()} == {"running", "new", "model"}
    listen(seconds=0.5)
    deadline = time.monotonic() + 30
    while (folder / "new.safetensors").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("kept", [0, 5, 60, -50])
def test_a_cut_file_is_a_fault(listen, folder, kept):
    (tokens, _), path = write(folder), folder / f"{NAME}.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Fault, match="incomplete"):
        take(remote(listen()), tokens)
    assert not list(folder.iterdir())


def test_a_stalled_fetch_times_out(listen, folder, monkeypatch):
    monkeypatch.setattr(flight, "SECONDS_FOR_A_CALL", 1)
    with pytest.raises(Transient, match="in time"):
        take(remote(listen(kind=stalling())), write(folder)[0])
    until(lambda: not list(folder.iterdir()))


def test_many_fetches_take_turns_on_a_slow_link_and_end_with_their_server(listen, folder):
    under_way, most = [], []

    class Slow(StatesService):
        def do_get(self, context, ticket):
            under_way.append(1)
            most.append(len(under_way))
            time.sleep(0.1)
            under_way.pop()
            return super().do_get(context, ticket)

    first = remote(listen(kind=Slow))
    tokens = {f"r{at}": write(folder, name=f"r{at}")[0] for at in range(60)}
    with ThreadPoolExecutor(len(tokens)) as threads:
        fetches = [threads.submit(take, replace(first, request=name), ids) for name, ids in tokens.items()]
        until(lambda: len(most) > 2 * flight.STREAMS)
        first.server.close()
    stopped = [fetch for fetch in fetches if "has stopped" in str(fetch.exception())]
    assert max(most) == flight.STREAMS and len(stopped) == len(tokens) - len(most) > 0


def test_a_file_is_kept_while_its_fetch_waits_for_a_turn(listen, folder, monkeypatch):
    monkeypatch.setattr(flight, "SECONDS_FOR_A_CALL", 1)
    place, tokens = remote(listen(seconds=2)), write(folder)[0]
    flight._turns[place.server] = turns = threading.Semaphore(0)
    threading.Timer(3, turns.release).start()
    assert len(take(place, tokens).states) == len(tokens)


def test_a_port_that_comes_back_is_used_at_once(listen, folder):
    place, (tokens, expected) = remote(f"grpc+tcp://127.0.0.1:{(port := free_port())}"), write(folder)
    with pytest.raises(Unreachable):
        take(place, tokens)
    listen(port=port)
    assert torch.equal(take(place, tokens).states, expected)


def test_proxy_variables_divert_nothing(listen, folder, stack, monkeypatch):
    proxy = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    for name in "grpc_proxy", "https_proxy", "http_proxy":
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
    for name in "no_proxy", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)
    assert len(take(remote(listen(), timeout=10), write(folder)[0]).states) == 3


def test_a_server_whose_fetches_stall_loses_its_requests_to_another(
    listen, target, tmp_path, stack, capture, monkeypatch
):
    monkeypatch.setattr(flight, "SECONDS_FOR_A_CALL", 2)
    mocks, kind = [], stalling()
    kind.stalls = lambda _: len(mocks[0].prompts) > 1  # It passes the preflight.
    for name, service in ("stalling", kind), ("healthy", StatesService):
        (tmp_path / name).mkdir()
        mocks.append(stack.enter_context(serving(Mock(target, tmp_path / name))))
        mocks[-1].headers = {STATES_HEADER: listen(tmp_path / name, kind=service)}
    data = capture(*mocks, concurrency=2)
    assert (data["captured"], data["skipped"]) == (10, {}) and len(mocks[0].prompts) > 1
    assert not list((tmp_path / "healthy").iterdir())


def test_the_preflight_says_what_keeps_the_states_away(listen, target, folder, stack, capture, monkeypatch):
    monkeypatch.setattr(states, "SECONDS_TO_APPEAR", 0.05)
    mock = stack.enter_context(serving(Mock(target, folder, record_layers=False)))
    for uri, message in {
        f"grpc+tcp://127.0.0.1:{(port := free_port())}": f"{port} cannot be fetched.*Open that port",
        listen(keys=["another"]): "refuses our credentials.*VLLM_API_KEY",
    }.items():
        mock.headers = {STATES_HEADER: uri}
        with pytest.raises(InputError, match=message):
            capture(mock)
    mock.headers, mock.fault = {}, lambda text, attempt: "missing"
    with pytest.raises(InputError, match=r"cannot be seen from here.*server\.states_port"):
        capture(mock)


def in_vllm(stack, folder, port=0, rank=0, arrived_at="127.0.0.1", **flags):
    """Start the middleware as uvicorn does. The address that it then announces, or why it did not start."""
    unset = dict.fromkeys(["api_key", "uds", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"])
    settings = {"shared_storage_path": folder, "network": {"port": port, "waiting_seconds": 60}}
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_connector_extra_config=settings),
        parallel_config=SimpleNamespace(_api_process_rank=rank),
    )
    state, sent = (
        SimpleNamespace(args=SimpleNamespace(host="127.0.0.1", **unset | flags), vllm_config=config),
        [],
    )

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "headers": []})

    async def send(message):
        sent.append(message)

    announcer = Announcer(app)
    asyncio.run(announcer({"type": "lifespan", "app": SimpleNamespace(state=state)}, None, send))
    if sent:
        return sent[0]["message"]
    if hasattr(announcer, "_service"):
        stack.callback(announcer._service.shutdown)
    asyncio.run(announcer({"type": "http", "server": (arrived_at, 8000)}, None, send))
    return dict(sent[0]["headers"])[STATES_HEADER.encode()].decode()


def test_the_service_takes_vllms_key_and_does_not_start_without_one(stack, folder, monkeypatch):
    with pytest.raises(InputError, match="refuses"):
        take(remote(in_vllm(stack, folder, api_key=["from-the-flag"])), write(folder)[0])
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert "Set VLLM_API_KEY" in in_vllm(stack, folder)


def test_api_servers_share_a_port_and_another_server_may_not(stack, folder, monkeypatch):
    port = free_port()
    assert {in_vllm(stack, folder, port, rank) for rank in (1, 0, 2)} == {f"grpc+tcp://127.0.0.1:{port}"}
    assert f"Port {port}" in in_vllm(stack, folder, port)
    assert in_vllm(stack, folder) != in_vllm(stack, folder, rank=1)
    assert in_vllm(stack, folder, port, 1, arrived_at="::1") == f"grpc+tcp://[::1]:{port}"
    monkeypatch.setenv(plugin.ADDRESS_VARIABLE, "localhost:9")
    assert in_vllm(stack, folder) == "grpc+tcp://localhost:9"


def test_with_vllms_certificate_the_wire_is_encrypted(stack, folder, tmp_path, listen, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    uri, (tokens, expected) = in_vllm(stack, folder, ssl_keyfile=key, ssl_certfile=certificate), write(folder)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with pytest.raises(Unreachable):
        take(remote(uri, url="https://localhost"), tokens)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with pytest.raises(Unreachable):
        take(remote(uri, url="https://127.0.0.1"), tokens)
    with pytest.raises(InputError, match="without TLS"):
        take(remote(listen(), url="https://localhost"), tokens)
    assert torch.equal(take(remote(uri, url="https://localhost"), tokens).states, expected)
