"""How fast states come over the network, beside a bare TCP copy of the same bytes, on loopback.

    python scripts/bench_transport.py [--json] [--megabytes 8 128 1024]

Another process serves files in /dev/shm, as an extraction server does. Ours is timed from the first call until
`take` returns the checked tensor. The server gives the memory back just after that.
The bare copy sends the same bytes from memory over an open connection, into new memory as ours must.
A second one fills a buffer that is used again. They take turns.
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from eagle_train.recipe.model import ServerSettings
from eagle_train.teacher.plugin.eagle_train_flight import StatesService
from eagle_train.teacher.served.flight import Remote
from eagle_train.teacher.served.http import API_KEY_VARIABLE, Server
from eagle_train.teacher.served.states import take

LAYERS, WIDTH = 4, 7168
"""Kimi-K2's states: 57 KB a token."""
KEY, REQUEST = "benchmark", "cmpl-benchmark-0"


def states_of(count: int) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int16)[:, None, None].expand(-1, LAYERS, WIDTH)


def serve(folder: Path, orders) -> None:
    service = StatesService("grpc+tcp://127.0.0.1:0", folder, [KEY], 600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        orders.send((service.port, listener.getsockname()[1]))
        connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while count := orders.recv():
        states = states_of(count).contiguous().view(torch.bfloat16)
        data = save({"token_ids": torch.arange(count), "hidden_states": states})
        del states
        orders.send(len(data))
        while (order := connection.recv(1)) != b"e":
            if order == b"w":
                (folder / f"{REQUEST}.safetensors").write_bytes(data)
                (folder / f"{REQUEST}.safetensors.lock").touch()
            connection.sendall(data if order == b"c" else b".")
    service.shutdown()


def copy(connection: socket.socket, into: np.ndarray) -> np.ndarray:
    connection.sendall(b"c")
    rest = memoryview(into)
    while rest:
        rest = rest[connection.recv_into(rest) :]
    return into


def settle(size: int) -> None:
    """A virtual machine is slow to touch memory that it has not used lately, which would fall on whoever goes first."""
    time.sleep(0.05 + size / 2e9)
    np.ones(size, np.uint8)


def measure(remote: Remote, connection: socket.socket, count: int, size: int, repeats: int) -> dict:
    tokens, used = list(range(count)), np.ones(size, np.uint8)
    ways = {
        "ours": lambda: take(remote, tokens).states,
        "tcp": lambda: copy(connection, np.empty(size, np.uint8)),
        "tcp_reused_buffer": lambda: copy(connection, used),
    }
    rates = {name: [] for name in ways}
    for _ in range(1 + repeats):
        connection.sendall(b"w")
        connection.recv(1)
        for name, way in ways.items():
            settle(size)
            began = time.perf_counter()
            result = way()
            rates[name].append(size / 1e9 / (time.perf_counter() - began))
            assert name != "ours" or torch.equal(result.view(torch.int16), states_of(count))
            del result
    connection.sendall(b"e")
    rate = {name: statistics.median(each[1:]) for name, each in rates.items()}
    row = {"megabytes": round(size / 1e6), "tokens": count}
    row |= {f"{name}_gb_per_second": round(value, 2) for name, value in rate.items()}
    return row | {"ratio": round(rate["ours"] / rate["tcp"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ[API_KEY_VARIABLE] = KEY
    orders, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(Path(folder), theirs), daemon=True
        )
        process.start()
        port, bare_port = orders.recv()
        remote = Remote(Server("http://127.0.0.1", ServerSettings()), f"grpc+tcp://127.0.0.1:{port}", REQUEST)
        rows = []
        with socket.create_connection(("127.0.0.1", bare_port)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for megabytes in options.megabytes:
                orders.send(count := max(1, round(megabytes * 1e6 / (2 * LAYERS * WIDTH))))
                rows.append(measure(remote, connection, count, orders.recv(), options.repeats))
        orders.send(0)
        process.join()
    if options.json:
        print(json.dumps(rows))
    else:
        print(*rows[0], sep="  ")
        for row in rows:
            print(*(f"{value:>{len(name)}}" for name, value in row.items()), sep="  ")


if __name__ == "__main__":
    main()
