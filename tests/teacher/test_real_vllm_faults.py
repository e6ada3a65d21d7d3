"""What the failover takes vLLM to do: its gauges, the names of its files, and what a hang-up leaves."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import psutil
import pytest

import eagle_train
from eagle_train.recipe.model import Recipe, ServerSettings
from eagle_train.records import Features, Sample, Sampling
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import read_tensors
from eagle_train.teacher.choose import open_teacher
from eagle_train.teacher.jobs import Job
from eagle_train.teacher.served import health
from eagle_train.teacher.served.completions import complete
from eagle_train.teacher.served.counters import GENERATED, has_worked, read_work
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.probe import probe
from eagle_train.teacher.served.states import discard
from tests.support import tiny, vllm
from tests.support.mock_server import Mock, serving

pytestmark = vllm.needs_vllm
CONTEXT = 8192


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(scope="module")
def url(model, states, tmp_path_factory):
    line = eagle_train.plan(target=model, settings=vllm.SETTINGS)["extraction_command"]
    line = line.replace("/dev/shm/eagle-train-states", str(states))
    with vllm.started(tmp_path_factory.mktemp("logs"), line) as (url,):
        yield url


@pytest.fixture
def server(url, model):
    with closing(Server(url, ServerSettings())) as server:
        probe(server, target_of(Recipe().changed(target={"model": str(model)})))
        yield server


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_long_prefill_shows_work_before_its_first_token_and_an_idle_server_shows_none(server):
    job, seen = Job("long", [7, 8, 9, 10] * 2000, Sampling(temperature=0.0), 1, 0), []
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(complete, server, job)
        while not answer.done():
            seen.append(read_work(server, 10))
            time.sleep(0.2)
    discard(answer.result().states)
    assert any(has_worked(a, b) and a["0"][GENERATED] == b["0"][GENERATED] for a, b in pairwise(seen))
    until(lambda: not has_worked(seen[0], read_work(server, 10)))


def test_a_request_on_which_we_hang_up_leaves_no_file(server, states):
    job = Job("endless", [7, 8], Sampling(temperature=0.0), CONTEXT - 2, 0)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(complete, server, job, with_states=True, ignore_eos=True)
        until(lambda: list(states.iterdir()))
        server.close()
        assert isinstance(answer.exception(), Fault)
    with closing(Server(server.url, ServerSettings())) as other:
        until(lambda: not read_work(other, 10)["0"]["vllm:num_requests_running"])
    assert not list(states.iterdir())


def test_an_engine_that_freezes_behind_a_live_api_is_set_aside_and_used_again(
    server, model, states, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(health, "PATIENCE", 4)
    (api,) = (each for each in psutil.Process().children() if server.url.rpartition(":")[2] in each.cmdline())
    samples = [Sample(str(i), [7, 8, 20 + i], [5, 6], False) for i in range(8)]
    with serving(Mock(model, tmp_path, context=CONTEXT)) as mock:
        recipe = Recipe().changed(target={"model": str(model)}, server={"urls": [server.url, mock.url]})
        with open_teacher(
            recipe, read_tensors(target_of(recipe)), (2, 4, 5), tmp_path, "states", "refused"
        ) as teacher:

            def on_the_mock():
                before = len(mock.prompts)
                assert [type(each) for each in teacher.capture(samples)] == [Features] * 8
                return len(mock.prompts) - before

            try:
                for process in api.children(recursive=True):
                    process.suspend()
                assert on_the_mock() == 8 and f"{server.url} is set aside" in caplog.text
                assert server.text("/health") == ""
            finally:
                for process in api.children(recursive=True):
                    process.resume()
            until(lambda: on_the_mock() < 8)
            until(lambda: not list(states.iterdir()))
