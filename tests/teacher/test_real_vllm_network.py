"""A real vLLM and its trainer share no folder, and the server's machine has no checkout."""

import shlex
import shutil
import string
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import torch

import eagle_train
from eagle_train.processes import free_port
from eagle_train.run.folder import StoredRun
from tests.support import apart, runs, tiny, vllm

pytestmark = vllm.needs_vllm
CHECKOUT, STATES = Path(__file__).parents[2], "/dev/shm/eagle-train-states"
KEY, WAITING_BYTES, WAITING_SECONDS = "a-key-for-tests", 200_000, 10
SETTINGS = runs.GENTLE | {"generate.max_tokens": 12, "train.eval_every": 99}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="module")
def site(target, traffic, tmp_path_factory):
    """The command that `plan` prints, running on a machine that has its own copy of the target."""
    apart.require_namespaces()
    theirs, ours, port = tmp_path_factory.mktemp("server"), tmp_path_factory.mktemp("trainer"), free_port()
    patches = shutil.copytree(vllm.PATCHES, theirs / "patches")
    settings = vllm.STOCK | {
        "server.states_port": port,
        "server.in_flight_gb": WAITING_BYTES / 1e9,
        "server.env": vllm.SETTINGS["server.env"] | {"PYTHONPATH": str(patches), "VLLM_API_KEY": KEY},
    }
    model = shutil.copytree(target, theirs / target.name)
    line = eagle_train.plan(target=model, settings=settings)["extraction_command"]
    line = line.replace('"waiting_seconds": 60', f'"waiting_seconds": {WAITING_SECONDS}')
    machine = apart.machine(theirs, hidden=[CHECKOUT, ours, target, traffic.parent])
    with closing(vllm.Running(theirs, f"{shlex.join(machine)} {line}")) as server:
        server.wait_until_ready()
        states = theirs / "shm" / Path(STATES).name
        yield SimpleNamespace(server=server, port=port, theirs=theirs, ours=ours, states=states)


@pytest.fixture(scope="module")
def stored(site, target, traffic):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        options = {"target": target, "traffic": traffic, "server": site.server.url, "settings": SETTINGS}
        data = eagle_train.train(out=site.ours / "stored", **options)["data"]
    return SimpleNamespace(folder=site.ours / "stored", data=data)


def ask(site, prompt, **headers):
    """A request whose states nobody fetches."""
    headers |= {"Authorization": f"Bearer {KEY}"}
    body = {"prompt": prompt, "max_tokens": 1}
    return httpx.post(f"{site.server.url}/v1/completions", json=body, headers=headers, timeout=120).json()


def wait_until_freed(site):
    runs.wait_until(lambda: not list(site.states.iterdir()), site.server.process, 6 * WAITING_SECONDS)


def assert_states_of_transformers(folder, target):
    run, model = StoredRun(folder), tiny.load(target)
    for row in run.index:
        sample, features = run.journal.read(row.key), run.store.read(row.key)
        aux, final, _ = tiny.plain_states(model, sample.tokens[:-1], [2, 4, 5])
        ours, theirs = (
            (torch.cat(features.aux).float(), features.final.float()),
            (aux, final[-len(sample.reply) :]),
        )
        torch.testing.assert_close(ours, theirs, rtol=2**-8, atol=1e-4)


def test_stored_states_are_those_of_transformers(site, stored, target):
    assert (stored.data["capture"], stored.data["captured"]) == ("vLLM, with generation", 60)
    assert_states_of_transformers(stored.folder, target)
    assert not list(site.states.iterdir())


def test_sessions_and_replies_that_end_at_a_stop_string(site, target, tmp_path):
    """Turns skip their history. At a stop string, vLLM's answer names no file."""
    rows = list(tiny.sessions(3)) + [
        row | {"stop": list(string.ascii_letters)} for row in tiny.conversations(8)
    ]
    options = {"traffic": tiny.write_traffic(tmp_path / "chat.jsonl", rows), "out": tmp_path / "run"}
    data = eagle_train.capture(target=target, server=site.server.url, max_tokens=24, **options)["data"]
    assert data["captured"] == 20 and not list(site.states.iterdir())
    run = StoredRun(tmp_path / "run")
    replies = [run.journal.read(row.key).reply for row in run.index]
    assert sum(len(reply) < 24 and reply[-1] not in tiny.STOP_IDS for reply in replies) > 3
    assert_states_of_transformers(tmp_path / "run", target)


def test_it_listens_only_on_the_servers_host(site):
    listening = [
        c.laddr for c in psutil.Process(site.server.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} == {
        ("127.0.0.1", site.server.port),
        ("127.0.0.1", site.port),
    }


def test_abandoned_states_stay_within_the_bound_and_are_freed_together(site):
    """Only one fits at a time. Were each to wait its turn, they would take eight times as long."""
    with runs.watching(site.states) as sizes:
        for first in range(10, 18):
            ask(site, [first] * 150)
        began = time.monotonic()
        wait_until_freed(site)
    assert 150_000 < max(sizes) < WAITING_BYTES and time.monotonic() - began < 4 * WAITING_SECONDS


def test_a_request_id_is_not_taken_for_a_path(site):
    answer = ask(site, [10, 11], **{"X-Request-Id": "team/job/1"})
    assert Path(answer["kv_transfer_params"]["hidden_states_path"]).parent == Path(STATES)
    assert not any(path.is_dir() for path in site.states.iterdir())


def test_two_ranks_stream_from_a_server_that_is_killed_and_comes_back(site, stored, target, traffic):
    out, cap, server = site.ours / "streamed", stored.data["stored_bytes"] / 2, site.server
    flags = [f"--set={name}={value}" for name, value in (SETTINGS | {"store.max_gb": cap / 1e9}).items()]
    command = "train", "--target", target, "--traffic", traffic, "--out", out, "--server", server.url, *flags
    launcher = *apart.machine(site.ours, hidden=[site.theirs]), sys.executable
    wait_until_freed(site)
    with runs.watching(out / "features", site.states) as sizes:
        trainer = runs.start(*command, "--nproc", 2, launcher=launcher)
        try:
            runs.wait_until(lambda: len(runs.lines(out / "metrics.jsonl")) >= 2, trainer)
            children = psutil.Process(trainer.pid).children(recursive=True)
            ranks = [child.pid for child in children if "LOCAL_RANK" in child.environ()]
            paths = STATES, site.states, out / "run.json", CHECKOUT / "pyproject.toml"
            views = [[apart.seen_by(pid, path) for path in paths] for pid in (server.process.pid, *ranks)]
            server.close()
            steps = len(runs.lines(out / "metrics.jsonl"))
            server.start()
            _, messages = runs.finish(trainer)
        finally:
            trainer.kill()
    assert views == [[True, True, False, False]] + 2 * [[False, False, True, True]]
    assert server.url in messages and steps < len(runs.lines(out / "metrics.jsonl")) / 2
    assert max(sizes) <= cap and len(StoredRun(out).store) < 20
    runs.assert_similar_training(out, stored.folder)
    wait_until_freed(site)
